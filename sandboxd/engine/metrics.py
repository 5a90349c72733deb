"""/metrics, for Prometheus. No label holds a sandbox's id or anything else that a caller or a guest chose."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path

import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from sandboxd.model.status import Status
from sandboxd.trace.counters import BUCKETS
from sandboxd.trace.observer import Observer
from sandboxd.trace.totals import BOUNDS, Distribution

_PROBE_BOUNDS = [2**bucket / 1e6 for bucket in range(1, BUCKETS)]

#: Label values, then the figure.
Samples = Iterable[tuple[Sequence[object], float]]


def exposition(status: Status, observer: Observer, cgroup: Path | None) -> bytes:
    """In Prometheus's text format. `cgroup` holds all sandboxes."""

    class Figures(Collector):
        def collect(self) -> Iterator[Metric]:
            return chain(
                _load(status), _limits(status), _operations(observer), _probes(observer), _host(cgroup)
            )

    return generate_latest(Figures())


def _family(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sandboxd_{name}", text, labels=labels)
    for values, figure in samples:
        family.add_metric([str(value) for value in values], figure)
    return family


def _histograms(
    name: str,
    text: str,
    label: str,
    bounds: Sequence[float],
    series: Iterable[tuple[object, list[int], float]],
) -> Metric:
    family = HistogramMetricFamily(f"sandboxd_{name}", text, labels=[label])
    edges = [*(repr(float(bound)) for bound in bounds), "+Inf"]
    for value, counts, seconds in series:
        family.add_metric([str(value)], list(zip(edges, accumulate(counts), strict=True)), seconds)
    return family


def _load(status: Status) -> Iterator[Metric]:
    nodes, templates = status.nodes, status.templates
    yield _family(
        "info", "The daemon's version.", ["version", "backend"], [((status.version, status.backend), 1)]
    )
    yield _family("density", "The most sandboxes leased at once.", [], [((), status.density)])
    yield _family("queued", "Creates that wait for room.", [], [((), status.queued)])
    yield _family("backlog", "Programs that wait for their turn.", [], [((), status.backlog)])
    yield _family("backlog_seconds", "The longest of those waits.", [], [((), status.backlog_seconds)])
    yield _family("leased", "Leased sandboxes.", ["node"], (([n.id], n.leased) for n in nodes))
    yield _family("slots", "Slots made so far.", ["node"], (([n.id], n.slots) for n in nodes))
    yield _family(
        "pool_ready", "Clones in the pool.", ["template"], (([t.name], t.pooled) for t in templates)
    )
    targets = (([t.name], t.pool_target) for t in templates)
    yield _family("pool_target", "Clones that the pool aims for.", ["template"], targets)
    events = (([event], count) for event, count in status.counters.items())
    yield _family("events_total", "The counters of `sandboxctl status`.", ["event"], events)


def _limits(status: Status) -> Iterator[Metric]:
    gated = (([node.id], node.gated) for node in status.nodes)
    yield _family("gate_waiting", "Commands that wait at the gate.", ["node"], gated)
    for name, text, field in (
        ("density_limit", "The automatic limit.", "limit"),
        ("density_changes_total", "Changes of the automatic limit.", "changes"),
        ("slowdown", "Commands' p99 slowdown, as the controller sees it.", "slowdown"),
        ("slowdown_target", "The most that it should be.", "target"),
    ):
        figures = [([node.id], getattr(node.auto, field)) for node in status.nodes if node.auto]
        yield _family(name, text, ["node"], (sample for sample in figures if sample[1] is not None))


def _operations(observer: Observer) -> Iterator[Metric]:
    def series(distributions: dict[str, Distribution]) -> list[tuple[object, list[int], float]]:
        return [(name, each.counts, each.seconds) for name, each in distributions.items()]

    totals = observer.totals
    yield _histograms(
        "operation_seconds",
        "Durations of creates, commands and waits for a turn.",
        "kind",
        BOUNDS,
        series(totals.durations),
    )
    yield _histograms("create_stage_seconds", "Creates' stages.", "stage", BOUNDS, series(totals.stages))
    outcomes = (((kind, outcome or "done"), count) for (kind, outcome), count in totals.outcomes.items())
    yield _family("operations_total", "Operations that have ended.", ["kind", "outcome"], outcomes)
    parts = (
        ((node, *part.partition("/")[::2]), seconds)
        for node, own in totals.parts.items()
        for part, seconds in own.items()
    )
    yield _family("cause_seconds_total", "Commands' time by cause.", ["node", "cause", "detail"], parts)
    waits = ((part.partition("/")[::2], seconds) for part, seconds in totals.waits.items())
    yield _family("wait_seconds_total", "Creates' and turns' time by cause.", ["cause", "detail"], waits)
    dropped = [((), observer.history.dropped)]
    yield _family("history_dropped_total", "Operations that the history could not store.", [], dropped)


def _probes(observer: Observer) -> Iterator[Metric]:
    up = observer.probes.counters is not None
    yield _family("probes_up", "Whether the eBPF probes are counting.", [], [((), up)])
    yield _family(
        "probe_failures_total", "Failures of the probe process.", [], [((), observer.probes.failures)]
    )
    nodes = observer.latencies() if up else []
    waits = [(node.node, node.run_queue.counts, node.run_queue.seconds) for node in nodes]
    yield _histograms("run_queue_wait_seconds", "vCPUs' waits for a CPU.", "node", _PROBE_BOUNDS, waits)
    exits = [((node.node, reason), each) for node in nodes for reason, each in node.exits.items()]
    labels = ["node", "reason"]
    yield _family("kvm_exits_total", "Exits.", labels, ((key, sum(each.counts)) for key, each in exits))
    yield _family(
        "kvm_exit_seconds_total", "Exits' handling.", labels, ((key, e.seconds) for key, e in exits)
    )


def _host(cgroup: Path | None) -> Iterator[Metric]:
    stalls = []
    for resource in ("cpu", "memory", "io"):
        with suppress(OSError):
            for line in Path("/proc/pressure", resource).read_text().splitlines():
                stalls.append(((resource, line.split()[0]), int(line.rpartition("=")[2]) / 1e6))
    yield _family("pressure_seconds_total", "The host's stall time.", ["resource", "extent"], stalls)

    host = psutil.virtual_memory()
    memory = {"host": host.total, "available": host.available, "daemon": psutil.Process().memory_info().rss}
    with suppress(OSError):
        if cgroup:
            memory["sandboxes"] = int((cgroup / "memory.current").read_text())
    yield _family("memory_bytes", "Memory.", ["of"], (([of], size) for of, size in memory.items()))
