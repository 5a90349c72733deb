"""What a converted layer's folder holds."""

from typing import Literal, NamedTuple

#: A guest has interrupt lines for this many more drives.
MOST_LAYERS = 12
#: An EROFS image or a folder. Either is a lower layer for overlayfs as it stands.
FILES = "files"
#: The layer's tree, for stacking and merging it without reading `FILES`.
INDEX = "index"
#: In the folder form, contents that `FILES` lacks or does not let the daemon read, each under its number.
SPARE = "spare"


class Form(NamedTuple):
    kind: Literal["erofs", "folder"]
    #: The host's id for a folder's root user. None if the daemon is not root, and mounts with `userxattr`.
    first_id: int | None = None
