"""What is known of a file in a sandbox, and of changes to it."""

from typing import Literal

from msgspec import Struct

ChangeKind = Literal["created", "written", "removed", "renamed", "attributes"]


class Entry(Struct, kw_only=True):
    """Of a link itself, not of what it leads to. Bytes of a name that are not UTF-8 are replaced."""

    path: str
    #: `st_mode`, with the kind of file.
    mode: int
    size: int
    modified_ns: int
    uid: int
    gid: int
    #: Names, or the numbers where the sandbox has none.
    owner: str
    group: str
    #: A link's text. Then its target with every link resolved, and that one's `st_mode`, if it has a target.
    link: str = ""
    target: str = ""
    target_mode: int = 0
    #: The extended attributes under `user.` that are text.
    attributes: dict[str, str] = {}


class Change(Struct):
    """`renamed` is about the old name, and the new one is `created`. `entry` is from just afterwards."""

    kind: ChangeKind
    path: str
    entry: Entry | None
