"""As `cold_images`, with 200 images and a bubblewrap daemon on this machine."""

import subprocess

from benchmarks.cold_images import churn
from benchmarks.frame import Bench, Report, wait_until
from tests.support.images import marked
from tests.support.local import LocalDaemon
from tests.support.registry import Registry

NATIVE = True

_IMAGES = 200
_HELD = 20


def run(bench: Bench) -> Report:
    registry, daemon = bench.enter_context(Registry()), bench.enter_context(LocalDaemon())
    references = [registry.push(f"cold:{number}", marked(str(number))) for number in range(_IMAGES)]
    settings = f'templates.python.enabled = false\n[images]\nregistries = ["{registry.address}"]\n'
    client = bench.enter_context(daemon.client())
    daemon.configure(settings)
    wait_until(lambda: not client.status().cache_used, "an empty cache")
    return churn(
        bench,
        client,
        references,
        _HELD,
        lambda more: daemon.configure(settings + more),
        lambda: int(subprocess.check_output(["du", "-sB1", daemon.store / "images"]).split()[0]),
    )
