"""/metrics, for Prometheus. No label holds a sandbox's id or anything else that a caller or a guest chose."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.model.status import Status
from sandboxd.trace.counters import BUCKETS
from sandboxd.trace.observer import Observer
from sandboxd.trace.totals import BOUNDS, Distribution

_PROBE_BOUNDS = [2**bucket / 1e6 for bucket in range(1, BUCKETS)]

#: Label values, then the figure.
Samples = Iterable[tuple[Sequence[object], float]]


def exposition(metrics: Iterable[Metric]) -> bytes:
    """In Prometheus's text format. Texts with no metric in common can be joined."""

    class Figures(Collector):
        def collect(self) -> Iterable[Metric]:
            return metrics

    return generate_latest(Figures())


def host_metrics(
    status: Status, observer: Observer, catalog: Catalog, store: Path, cgroup: Path | None, own_memory: int
) -> Iterator[Metric]:
    """`cgroup` holds all sandboxes. `own_memory` is that of all the daemon's processes."""
    yield from _load(status)
    yield from _limits(status)
    yield from _templates(status, catalog)
    yield from _storage(status, catalog, store)
    yield from _operations(observer)
    yield from _probes(observer)
    yield from _host(cgroup, own_memory)


def family(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"sandboxd_{name}", text, labels=labels)
    for values, figure in samples:
        metric.add_metric([str(value) for value in values], figure)
    return metric


def _histograms(
    name: str,
    text: str,
    label: str,
    bounds: Sequence[float],
    series: Iterable[tuple[object, list[int], float]],
) -> Metric:
    metric = HistogramMetricFamily(f"sandboxd_{name}", text, labels=[label])
    edges = [*(repr(float(bound)) for bound in bounds), "+Inf"]
    for value, counts, seconds in series:
        metric.add_metric([str(value)], list(zip(edges, accumulate(counts), strict=True)), seconds)
    return metric


def _series(distributions: dict[str, Distribution]) -> list[tuple[object, list[int], float]]:
    return [(name, each.counts, each.seconds) for name, each in distributions.items()]


def _load(status: Status) -> Iterator[Metric]:
    nodes, templates = status.nodes, status.templates
    yield family(
        "info", "The daemon's version.", ["version", "backend"], [((status.version, status.backend), 1)]
    )
    yield family("density", "The most sandboxes leased at once.", [], [((), status.density)])
    yield family("queued", "Creates that wait for room.", [], [((), status.queued)])
    yield family("parked", "Leased sandboxes whose memory is on disk.", [], [((), status.parked)])
    short = (([node.id], node.id in status.short_of_memory) for node in nodes)
    yield family("short_of_memory", "Whether creates and commands wait for memory.", ["node"], short)
    yield family("draining", "Whether new sandboxes are refused.", [], [((), status.draining)])
    broken = status.config_error is not None
    yield family("config_error", "Whether the config files are not all in force.", [], [((), broken)])
    yield family("backlog", "Programs that wait for their turn.", [], [((), status.backlog)])
    yield family("backlog_seconds", "The longest of those waits.", [], [((), status.backlog_seconds)])
    yield family("leased", "Leased sandboxes.", ["node"], (([n.id], n.leased) for n in nodes))
    yield family("slots", "Slots made so far.", ["node"], (([n.id], n.slots) for n in nodes))
    yield family("pool_ready", "Clones in the pool.", ["template"], (([t.name], t.pooled) for t in templates))
    targets = (([t.name], t.pool_target) for t in templates)
    yield family("pool_target", "Clones that the pool aims for.", ["template"], targets)
    events = (([event], count) for event, count in status.counters.items())
    yield family("events_total", "The counters of `sandboxctl status`.", ["event"], events)


def _limits(status: Status) -> Iterator[Metric]:
    gated = (([node.id], node.gated) for node in status.nodes)
    yield family("gate_waiting", "Commands that wait at the gate.", ["node"], gated)
    for name, text, field in (
        ("density_limit", "The automatic limit.", "limit"),
        ("density_changes_total", "Changes of the automatic limit.", "changes"),
        ("slowdown", "Commands' p99 slowdown, as the controller sees it.", "slowdown"),
        ("slowdown_target", "The most that it should be.", "target"),
    ):
        figures = [([node.id], getattr(node.auto, field)) for node in status.nodes if node.auto]
        yield family(name, text, ["node"], (sample for sample in figures if sample[1] is not None))


def _templates(status: Status, catalog: Catalog) -> Iterator[Metric]:
    # `status` also knows of templates that are built, and whose sandboxes do not start.
    states = {name: "queued" if it.queued else it.state for name, it in catalog.templates.items()}
    counts = Counter(
        (states | {it.name: "failed" for it in status.templates if it.state == "failed"}).values()
    )
    by_state = (([state], counts[state]) for state in ("cold", "queued", "building", "ready", "failed"))
    yield family("templates", "Templates asked for since the daemon started.", ["state"], by_state)
    failed = (([it.name], it.state == "failed") for it in status.templates)
    yield family("template_failed", "Whether a template in use has failed.", ["template"], failed)
    builds = _series(catalog.build_times)
    yield _histograms("build_seconds", "Builds, with their pulls and waits.", "outcome", BOUNDS, builds)


def _storage(status: Status, catalog: Catalog, store: Path) -> Iterator[Metric]:
    cache = [(["used"], status.cache_used), (["budget"], status.cache_size)]
    yield family("cache_bytes", "The cache of built templates.", ["of"], cache)
    layers = sum(note.layer is not None for note in catalog.cache.notes.values())
    others = len(catalog.cache.notes) - layers
    yield family("cache_images", "Built templates and snapshots in the cache.", [], [((), others)])
    yield family("cache_layers", "Layers in the cache.", [], [((), layers)])
    space = []
    with suppress(OSError):  # a store that is gone must not take the other figures with it
        usage = shutil.disk_usage(store)
        space = [(["total"], usage.total), (["free"], usage.free)]
    yield family("store_bytes", "The store's file system.", ["of"], space)


def _operations(observer: Observer) -> Iterator[Metric]:
    totals = observer.totals
    yield _histograms(
        "operation_seconds",
        "Durations of creates, commands and waits for a turn.",
        "kind",
        BOUNDS,
        _series(totals.durations),
    )
    yield _histograms("create_stage_seconds", "Creates' stages.", "stage", BOUNDS, _series(totals.stages))
    outcomes = (((kind, outcome or "done"), count) for (kind, outcome), count in totals.outcomes.items())
    yield family("operations_total", "Operations that have ended.", ["kind", "outcome"], outcomes)
    parts = (
        ((node, *part.partition("/")[::2]), seconds)
        for node, own in totals.parts.items()
        for part, seconds in own.items()
    )
    yield family("cause_seconds_total", "Commands' time by cause.", ["node", "cause", "detail"], parts)
    waits = ((part.partition("/")[::2], seconds) for part, seconds in totals.waits.items())
    yield family("wait_seconds_total", "Creates' and turns' time by cause.", ["cause", "detail"], waits)
    dropped = [((), observer.history.dropped)]
    yield family("history_dropped_total", "Operations that the history could not store.", [], dropped)


def _probes(observer: Observer) -> Iterator[Metric]:
    up = observer.probes.counters is not None
    yield family("probes_up", "Whether the eBPF probes are counting.", [], [((), up)])
    yield family(
        "probe_failures_total", "Failures of the probe process.", [], [((), observer.probes.failures)]
    )
    nodes = observer.latencies() if up else []
    waits = [(node.node, node.run_queue.counts, node.run_queue.seconds) for node in nodes]
    yield _histograms("run_queue_wait_seconds", "vCPUs' waits for a CPU.", "node", _PROBE_BOUNDS, waits)
    exits = [((node.node, reason), each) for node in nodes for reason, each in node.exits.items()]
    labels = ["node", "reason"]
    yield family("kvm_exits_total", "Exits.", labels, ((key, sum(each.counts)) for key, each in exits))
    yield family("kvm_exit_seconds_total", "Exits' handling.", labels, ((key, e.seconds) for key, e in exits))


def _host(cgroup: Path | None, own_memory: int) -> Iterator[Metric]:
    stalls = []
    for resource in ("cpu", "memory", "io"):
        with suppress(OSError):
            for line in Path("/proc/pressure", resource).read_text().splitlines():
                stalls.append(((resource, line.split()[0]), int(line.rpartition("=")[2]) / 1e6))
    yield family("pressure_seconds_total", "The host's stall time.", ["resource", "extent"], stalls)

    host = psutil.virtual_memory()
    memory = {"host": host.total, "available": host.available, "daemon": own_memory}
    with suppress(OSError):
        if cgroup:
            memory["sandboxes"] = int((cgroup / "memory.current").read_text())
            memory["parked"] = int((cgroup / "memory.swap.current").read_text())
    yield family("memory_bytes", "Memory.", ["of"], (([of], size) for of, size in memory.items()))
