"""From a layer's tar to something that overlayfs can mount. docs/templates.md has the format and the limits.

`program` runs apart from the daemon, and imports little. `jobs` is the daemon's way in.
"""

from sandboxd.templates.layers.erofs import empty_image
from sandboxd.templates.layers.form import FILES, MOST_LAYERS, Form

__all__ = ["FILES", "MOST_LAYERS", "Form", "empty_image"]
