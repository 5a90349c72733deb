"""Bubblewrap daemons on this machine, today's and the first release's."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.frame import Row
from benchmarks.images.first_result import first_result
from benchmarks.images.tasks import READ_MARK
from tests.support.images import marked
from tests.support.local import LocalDaemon
from tests.support.registry import Registry


def socket_of(daemon: LocalDaemon) -> str:
    return daemon.url.removeprefix("unix://")


def use_image(daemon: LocalDaemon, reference: str) -> Row:
    """Its tag must be its mark."""
    row = first_result(socket_of(daemon), {"image": reference}, READ_MARK)
    assert row["said"] == reference.rpartition(":")[2], row
    return row


@contextmanager
def image_daemon(registry: Registry, kind: type[LocalDaemon] = LocalDaemon) -> Iterator[LocalDaemon]:
    """Its store is empty but for one tiny image, which has warmed its code up."""
    daemon = kind(f'templates.python.enabled = false\nimages.registries = ["{registry.address}"]')
    try:
        use_image(daemon.start(wait_for_template=False), registry.push("tiny:tiny", marked("tiny")))
        yield daemon
    finally:
        daemon.close()
