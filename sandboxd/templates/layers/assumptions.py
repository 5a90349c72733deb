"""What a layer takes for granted of those below it, and what it takes to set that right.

A layer is converted before the layers below it are known. Where it passes through a folder without having an
entry for it, it notes the path, and assumes a folder or nothing there.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from sandboxd.templates.layers.tree import PLAIN, File, Folder, Parts, find, look_up

#: What else it may assume of a path.
EXISTS, IS_PLAIN = 1, 2
Assumptions = Mapping[Parts, int]
#: "patch" is a layer on top that sets folders' metadata right. "resolve" is a copy in the layer's place.
Remedy = Literal["none", "patch", "resolve"]


def remedy(assumptions: Assumptions | None, below: Sequence[Folder]) -> Remedy:
    if assumptions is None:
        return "resolve"
    needed: Remedy = "none"
    for parts, assumed in assumptions.items():
        found = find(below, parts)
        if isinstance(found, File) or (assumed & EXISTS and not found):
            return "resolve"
        if assumed & IS_PLAIN and found and found[0].meta._replace(mtime_ns=0) != PLAIN:
            needed = "patch"
    return needed


def patch(layer: Folder, right: Sequence[Folder]) -> Folder:
    """Those of a layer's folders whose metadata differs in the stack `right`, with their parents."""
    root = Folder(layer.meta)
    for name, child in layer.children.items():
        if isinstance(child, Folder) and isinstance(found := look_up(right, name), list) and found:
            patched = patch(child, found)
            patched.meta = found[0].meta
            if patched.children or patched.meta != child.meta:
                root.children[name] = patched
    return root
