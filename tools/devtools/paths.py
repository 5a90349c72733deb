"""Where things live. Caches and the test host belong to the user, not to a checkout."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = CHECKOUT / "build"
VENV_PYTHON = CHECKOUT / ".venv/bin/python"
RECIPES = Path(__file__).resolve().parent / "recipes"

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandboxd"
STATE = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sandboxd/testhost"
