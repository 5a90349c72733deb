"""Puts Firecracker and this checkout's packages into the test host, skipping what it already has."""

import json
import os
import tempfile
import time
from pathlib import Path

from . import deb, ssh
from .cache import digest
from .deb import Package
from .errors import say
from .machine import API_PORT, Machine
from .paths import CACHE

STAMPS = "/var/lib/testhost"
PROGRAMS = "/usr/local/bin"
DROP_IN = "/etc/sandboxd/conf.d/50-testhost.toml"
# The holder too, although an upgrade leaves it running: all that runs must come from this checkout.
STOP = "for unit in sandboxd sandboxd-holder; do systemctl stop $unit.service 2>/dev/null || true; done"
BOOT_ARGS_VARIABLE = "TESTHOST_GUEST_BOOT_ARGS"
#: What the guest's kernel would otherwise do here costs far more when emulated.
GUEST_BOOT_ARGS = "mitigations=off tsc=reliable init_on_alloc=0"


def drop_in(host: Machine) -> str:
    return f"""\
[api]
listen = "0.0.0.0:{API_PORT}"
[api.tokens]
admin = "{host.token}"
run_code = "{host.run_code_token}"
docker = "{host.docker_token}"
[timeouts]
boot = "5m"
restore = "60s"
guest = "60s"
[firecracker]
extra_boot_args = {json.dumps(os.environ.get(BOOT_ARGS_VARIABLE, GUEST_BOOT_ARGS))}
"""


def _holds(host: Machine, condition: str) -> bool:
    return ssh.script(host, f"if {condition}; then echo yes; fi", doing="see what is installed") == "yes\n"


def firecracker(host: Machine, binaries: list[Path]) -> None:
    for binary in binaries:
        key, stamp, target = digest(binary), f"{STAMPS}/{binary.name}", f"{PROGRAMS}/{binary.name}"
        if not _holds(host, f"grep -qsx {key} {stamp} && test -x {target}"):
            steps = f"{STOP}; install /dev/stdin {target}; echo {key} >{stamp}"
            ssh.script(host, steps, doing=f"install {binary.name}", stdin=binary)


def configuration(host: Machine) -> None:
    steps = f"""
cat >{STAMPS}/drop-in <<'END'
{drop_in(host)}END
cmp -s {STAMPS}/drop-in {DROP_IN} || {{ {STOP}; install -D -m 600 {STAMPS}/drop-in {DROP_IN}; }}
"""
    ssh.script(host, steps, doing=f"write {DROP_IN}")


def package(host: Machine, package: Package) -> None:
    key, stamp = package.key(), f"{STAMPS}/{package.name}"
    # A test may have removed the package since.
    if _holds(host, f"grep -qsx {key} {stamp} && test -e /usr/share/doc/{package.name}/copyright"):
        return
    say(f"installing {package.name}")
    started = time.monotonic()
    steps = f"""
rm -f {stamp}
cat >/run/testhost.deb
{STOP}
dpkg --force-unsafe-io --force-confnew --force-confmiss --install /run/testhost.deb
rm /run/testhost.deb
echo {key} >{stamp}
"""
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="deb-") as scratch:
        # Under emulation, undoing the lightest compression costs less than copying the bytes that it saves.
        built = deb.build(package, Path(scratch), "zstd")
        ssh.script(host, steps, doing=f"install {package.name}", stdin=built)
    say(f"installed {package.name} in {time.monotonic() - started:.0f} s")
