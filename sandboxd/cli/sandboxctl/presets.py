"""Ready-made recipes for `template build --preset`, as fields to lay over the python template's."""

import shlex
from importlib.resources import files
from typing import Any

from sandboxd.model.program import RUN_CODE_TEMPLATE
from sandboxd.model.units import GIB, MIB

_PACKAGE_SOURCES = ["deb.debian.org:80", "pypi.org:443", "files.pythonhosted.org:443"]
# What solutions to contest and mathematics problems import. numpy stays at 1, for which those were written.
_SOLUTIONS_IMPORT = (
    *("numpy==1.26.4", "scipy==1.11.4", "sympy==1.13.3", "mpmath==1.3.0", "gmpy2==2.1.5", "numba==0.59.1"),
    *("networkx==3.2.1", "sortedcontainers==2.4.0", "pandas==2.2.3", "scikit-learn==1.4.2"),
    *("matplotlib==3.8.4", "pytest==7.4.4", "pytest-mock==3.12.0"),
)
# Each host of a fleet builds for itself, and all must get the same.
_THEY_NEED = (
    *("cloudpickle==3.1.3", "contourpy==1.3.3", "cycler==0.12.1", "fonttools==4.69.1", "iniconfig==2.3.1"),
    *("joblib==1.6.0", "kiwisolver==1.5.1", "llvmlite==0.42.0", "packaging==26.4", "pillow==13.0.0"),
    *("pluggy==1.7.0", "pyparsing==3.3.4", "python-dateutil==4.0.0", "pytz==2026.6", "threadpoolctl==3.8.0"),
    "tzdata==2026.6",
)
_INTERPRETER = "/opt/code-interpreter"
_CELLS_IMPORT = (
    *("ipykernel==6.31.0", "ipython==9.15.0", "bash_kernel==0.10.0", "matplotlib==3.10.9", "seaborn==0.13.2"),
    *("numpy==2.3.5", "pandas==2.2.3", "scipy==1.17.1", "sympy==1.14.0", "requests==2.33.0"),
)


def _apt_install(*packages: str) -> str:
    install = "DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends"
    return f"apt-get update && {install} {' '.join(packages)} && apt-get clean && rm -r /var/lib/apt/lists/*"


def _pip_install(*packages: str) -> str:
    return f"pip install --no-cache-dir --only-binary :all: --root-user-action ignore {' '.join(packages)}"


def _copy_interpreter() -> str:
    """sandboxd/interpreter is no package: only the template has what it imports."""
    sources = {it.name: it for it in (files("sandboxd") / "interpreter").iterdir() if it.name.endswith(".py")}
    writes = [f"printf %s {shlex.quote(sources[name].read_text())} >{name}" for name in sorted(sources)]
    return " && ".join([f"mkdir -p {_INTERPRETER}", f"cd {_INTERPRETER}", *writes])


PRESETS: dict[str, dict[str, Any]] = {
    RUN_CODE_TEMPLATE: {
        "setup": [
            _apt_install("g++", "git"),
            _pip_install(*_SOLUTIONS_IMPORT, *_THEY_NEED),
            "python3 -c 'import matplotlib.pyplot'",  # its first import lists the fonts
        ],
        "setup_network": _PACKAGE_SOURCES,
        # Room for verl's limit of 1024 MB, so that its sandboxes start from the warmed-up snapshot.
        "memory": 1280 * MIB,
        "warmup": "python3 -c 'import json, re, typing, statistics, numpy, sortedcontainers, sympy, pytest'",
    },
    # The name that e2b-code-interpreter asks for.
    "code-interpreter-v1": {
        "setup": [
            _pip_install(*_CELLS_IMPORT),
            "python3 -m bash_kernel.install --prefix /usr/local",
            # Python looks there for what a cell has installed only if the folder was there at its start.
            "runuser -u user -- sh -c 'mkdir -p $(python3 -m site --user-site)'",
            _copy_interpreter(),
        ],
        "setup_network": _PACKAGE_SOURCES,
        "memory": GIB,
        "user": "user",
        "workdir": "/home/user",
        "warmup": ["python3", f"{_INTERPRETER}/server.py"],
    },
}
