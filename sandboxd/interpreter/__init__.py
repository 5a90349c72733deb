"""The code-interpreter template's server. The daemon imports none of its modules: set-up copies them in."""

import shlex
from importlib.resources import files

FOLDER = "/opt/code-interpreter"


def copy_step() -> str:
    """A shell line that writes them to FOLDER."""
    sources = sorted((it.name, it) for it in files(__name__).iterdir() if it.name.endswith(".py"))
    writes = [
        f"printf %s {shlex.quote(it.read_text())} >{name}" for name, it in sources if name != "__init__.py"
    ]
    return " && ".join([f"mkdir -p {FOLDER}", f"cd {FOLDER}", *writes])
