"""From a layer's tar to something that overlayfs can mount. docs/templates.md has the format and the limits.

Every conversion starts a program from this package, so only `jobs` may import anything slow.
"""

from sandboxd.templates.layers.erofs import empty_image
from sandboxd.templates.layers.form import FILES, MOST_LAYERS, Form

__all__ = ["FILES", "MOST_LAYERS", "Form", "empty_image"]
