"""`sandboxctl trace`."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import Pairs, connect, views, views_option
from sandboxd.cli.sandboxctl.trace_timeline import timeline
from sandboxd.cli.sandboxctl.why import NO_MATCH, select, selection_options
from sandboxd.client.calls import Select
from sandboxd.host.files import write_atomically
from sandboxd.model.diagnosis import Histogram, Latencies, Latency

_STARS = 40
_EXITS_DRAWN = 2


@output.command(
    examples="""
        sandboxctl trace
        sandboxctl trace --exit cpuid --interval 5s SANDBOX
        sandboxctl trace --label step=412 --out step.json
    """,
)
@click.option("--interval", "-i", type=output.DURATION, default="2s", show_default=True, help="Of each view.")
@views_option
@click.option("--exit", "reasons", metavar="REASON", multiple=True, help="Draw these, not the two costliest.")
@click.option(
    "--out", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write a timeline instead."
)
@selection_options
@output.json_option
def trace(
    interval: float,
    count: int | None,
    reasons: Sequence[str],
    out: Path | None,
    since: float | None,
    until: float | None,
    labels: Pairs,
    sandbox: str | None,
    as_json: bool,
) -> None:
    """Draw live histograms of run-queue and exit latency.

    They are of each node, or of SANDBOX. With --out, it writes the operations that `why` would look at
    as a timeline for Perfetto.
    """
    if out:
        _write_timeline(out, select(since, until, labels, sandbox))
        return
    if since or until or labels:
        raise click.UsageError("--since, --until and --label choose the operations for --out")
    client = connect()
    before = client.latencies(sandbox)
    for _ in views(count, as_json):
        time.sleep(interval)
        after = client.latencies(sandbox)
        changes = [_change(*pair) for pair in zip(after, before, strict=False)]
        before = after
        if as_json:
            output.print_json(Latencies(changes))
        else:
            click.echo("\n".join(line for change in changes for line in _view(change, reasons)))


def _write_timeline(path: Path, selection: Select) -> None:
    found = connect().operations(**selection)
    if not found.operations:
        raise click.ClickException(NO_MATCH)
    data = msgspec.json.encode(timeline(found.operations))
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(data)
    else:
        write_atomically(path, data, durable=False)
    sample = f", those of one sandbox in {found.sampled}," if found.sampled > 1 else ""
    output.note(f"wrote {len(found.operations)} operations{sample} to {path}; open it in Perfetto")


def _less(after: Histogram, before: Histogram | None) -> Histogram:
    # Totals begin again when the probes do.
    if before is None or any(a < b for a, b in zip(after.counts, before.counts, strict=True)):
        return after
    counts = [a - b for a, b in zip(after.counts, before.counts, strict=True)]
    return Histogram(counts=counts, seconds=max(0.0, after.seconds - before.seconds))


def _change(after: Latency, before: Latency) -> Latency:
    exits = {reason: _less(each, before.exits.get(reason)) for reason, each in after.exits.items()}
    costliest = sorted(exits.items(), key=lambda item: -item[1].seconds)
    return Latency(
        node=after.node,
        sandbox=after.sandbox,
        run_queue=_less(after.run_queue, before.run_queue),
        exits={reason: each for reason, each in costliest if any(each.counts)},
    )


def _view(latency: Latency, reasons: Sequence[str]) -> Iterator[str]:
    subject = f"{time.strftime('%H:%M:%S')} {latency.sandbox or f'node {latency.node}'}"
    yield f"{subject}: run queue"
    yield from draw(latency.run_queue.counts)
    for reason in reasons or list(latency.exits)[:_EXITS_DRAWN]:
        yield f"{subject}: {reason} exits"
        yield from draw(latency.exits[reason].counts if reason in latency.exits else [])
    if latency.exits:
        columns = ["EXIT", "COUNT", "TOTAL MS", "MEAN US"]
        rows = [
            (reason, sum(e.counts), f"{e.seconds * 1e3:.1f}", f"{e.seconds * 1e6 / sum(e.counts):.1f}")
            for reason, e in latency.exits.items()
        ]
        yield output.format_table(columns, rows, columns[1:]) + "\n"


def draw(counts: Sequence[int]) -> Iterator[str]:
    """In the form of BCC's runqlat."""
    used = max((bucket + 1 for bucket, count in enumerate(counts) if count), default=0)
    yield f"     {'usecs':<19} : count     distribution" if used else "     none"
    for bucket, count in enumerate(counts[:used]):
        low, high = bucket and 1 << bucket, (2 << bucket) - 1 if bucket < len(counts) - 1 else "..."
        yield f"{low:>10} -> {high:<10} : {count:<8} |{'*' * (_STARS * count // max(counts)):<{_STARS}}|"
    yield ""
