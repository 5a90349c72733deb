"""The test host, with the first release's daemon beside today's, and a registry on its loopback."""

import json
import pickle
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import pyroute2

from benchmarks.frame import Bench, Row
from benchmarks.recycle.ways import STORE
from tests.release.release import release
from tests.support.images import Image, entry, tar
from tests.support.local import AGENT, CHECKOUT
from tests.support.testhost import Host
from tools.devtools import install
from tools.devtools.wheels import SITE

#: On the store's file system, so that both daemons have reflinks.
FOLDER = f"{STORE}/benchmark"
RELEASE_STORE = f"{FOLDER}/store"
_RELEASE_RUN = "/run/sandboxd-release"
_SOCKETS = {"sandboxd": "/run/sandboxd/sandboxd.sock", "release": f"{_RELEASE_RUN}/sandboxd.sock"}
_RELEASE_CONFIG = f"""
store = "{RELEASE_STORE}"
runtime_dir = "{_RELEASE_RUN}"
agent = "{FOLDER}/{AGENT.name}"
host.first_uid = 1700000000
network.enabled = false
"""
# Today's drop-in has keys that the release would refuse, but not in these tables.
_START_RELEASE = f"""
mkdir -p {_RELEASE_RUN}
sed -n '/^.timeouts/,$p' {install.DROP_IN} >>{FOLDER}/release.toml
unit() {{ name=$1; shift; systemd-run --quiet --collect --unit=benchmark-$name --slice=sandboxd.slice "$@"; }}
unit holder -p Delegate=yes -E PYTHONPATH={FOLDER} \\
    python3 -c 'from sandboxd.host.launcher.server import main; main()' {_RELEASE_RUN}/launcher.sock
unit daemon -p Type=notify -p CPUWeight=1000 -p TimeoutStartSec=5min -E PYTHONPATH={FOLDER}:/{SITE} \\
    -E SANDBOXD_HOLDER={_RELEASE_RUN}/launcher.sock \\
    python3 -c 'from sandboxd.cli.daemon import main; main()' --config {FOLDER}/release.toml
"""
_STOP = f"""
for name in daemon holder registry; do systemctl stop benchmark-$name 2>/dev/null || true; done
rm -rf --one-file-system {FOLDER} {_RELEASE_RUN}
"""
_SERVE = f"""
import pickle
from tests.support.registry import Registry
registry = Registry()
for name, image in pickle.load(open("{FOLDER}/images.pickle", "rb")).items():
    registry.push(name, image)
print(registry.address, flush=True)
registry.serve_forever()
"""
_START_REGISTRY = f"""
systemd-run --quiet --collect --unit=benchmark-registry -p StandardOutput=file:{FOLDER}/address \\
    -E PYTHONPATH={FOLDER} python3 -c {shlex.quote(_SERVE)}
until [ -s {FOLDER}/address ]; do systemctl is-active --quiet benchmark-registry; sleep 0.2; done
cat {FOLDER}/address
"""


class TwoVersions:
    def __init__(self, bench: Bench, settings: str, images: Mapping[str, Image] | None = None) -> None:
        """`settings` are for both daemons. With `images`, by name and tag, the release builds no python."""
        self._shell = bench.shell
        self._shell.run(_STOP)
        bench.callback(self._shell.run, _STOP)
        self._send(_programs())
        self.registry = self._serve(images) if images else ""
        settings += f"trace.probes = false\npool.size = {bench.option('pool', 4)}\n"
        settings += f'images.registries = ["{self.registry}"]\n' if images else ""
        Host().configure(settings)
        bench.callback(Host().configure, "")
        python = f"templates.python.enabled = {'false' if images else 'true'}\n"
        self._shell.write(f"{FOLDER}/release.toml", _RELEASE_CONFIG + python + settings)
        self._shell.run(_START_RELEASE)

    def first_result(self, version: str, create: Row, argv: list[str]) -> Row:
        words = f"{FOLDER}/first_result.py", _SOCKETS[version], json.dumps(create), json.dumps(argv)
        row: Row = json.loads(self._shell.run(f"python3 {shlex.join(words)}"))
        return row

    def _serve(self, images: Mapping[str, Image]) -> str:
        packed = {name: SimpleNamespace(blobs=it.blobs, digest=it.digest) for name, it in images.items()}
        self._send({"images.pickle": pickle.dumps(packed)})
        return self._shell.run(_START_REGISTRY)

    def _send(self, files: Mapping[str, bytes]) -> None:
        unpack = [
            CHECKOUT / "tools/testhost",
            "run",
            "--",
            "sh",
            "-c",
            f"mkdir -p {FOLDER}; tar -x -C {FOLDER}",
        ]
        subprocess.run(unpack, input=tar(*(entry(*file) for file in files.items())), check=True)


def _programs() -> dict[str, bytes]:
    tree, script = release().tree, Path(__file__).with_name("first_result.py")
    paths = {str(path.relative_to(tree)): path for path in tree.glob("sandboxd/**/*.py")}
    paths |= {f"tests/support/{it}.py": CHECKOUT / f"tests/support/{it}.py" for it in ("images", "registry")}
    library = Path(pyroute2.__file__).parent  # which only the release needs
    paths |= {str(path.relative_to(library.parent)): path for path in library.rglob("*.py")}
    paths |= {AGENT.name: tree / "build" / AGENT.name, script.name: script}
    return {name: path.read_bytes() for name, path in paths.items()}
