"""`sandboxctl why`."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import Pairs, connect, filter_option
from sandboxd.client.calls import Select
from sandboxd.model.diagnosis import Diagnosis
from sandboxd.model.fleet import NodeDiagnosis
from sandboxd.model.text import printable
from sandboxd.model.units import format_duration, parse_duration

_DEFAULT_SECONDS = 300.0
# A bare number from here up is Unix time, not thirty years ago.
_UNIX_TIME = 1e9
_LEAST_SHARE = 0.01
NO_MATCH = "the history has no operation that matches; try an earlier --since"


def parse_moment(text: str, now: datetime | None = None) -> float:
    """Unix time, or for a duration, its negative: the daemon counts that back on its own clock."""
    words, now = text.strip().removesuffix("ago").strip(), now or datetime.now()
    if words == "now":
        words = "0"
    with suppress(ValueError, OverflowError):
        seconds = parse_duration(words.removeprefix("-").removeprefix("@"))
        return seconds if seconds >= _UNIX_TIME else -max(seconds, 0.001)
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", words):
            hour, minute, second = map(int, [*words.split(":"), "0"][:3])
            moment = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return (moment - timedelta(days=moment > now)).timestamp()
        return max(0.0, datetime.fromisoformat(words).timestamp())
    raise ValueError(f'{text!r} is not a time; write it like 5m, 03:15 or "2030-01-31 03:15"')


_MOMENT = output.Parsed("time", parse_moment)
selection_options = output.together(
    click.option("--since", type=_MOMENT, help="How long ago, or a local time: 5m, 03:15, 2030-01-31T03:15."),
    click.option("--until", type=_MOMENT, help="Likewise. Default: now."),
    filter_option,
    click.argument("sandbox", required=False),
)


def select(since: float | None, until: float | None, labels: Pairs, sandbox: str | None) -> Select:
    if since is None and not labels and not sandbox:
        since = (until or 0.0) - _DEFAULT_SECONDS
    return {"since": since, "until": until, "labels": output.selector(labels), "sandbox": sandbox}


@output.command(
    examples="""
        sandboxctl why
        sandboxctl why --since 02:00 --until 02:30
        sandboxctl why --label step=412 --rollouts
        sandboxctl why --fleet --label step=412
    """,
)
@selection_options
@click.option("--rollouts", is_flag=True, help="Compare whole sandboxes, not single creates and commands.")
@click.option("--fleet", is_flag=True, help="Ask every node, and explain the one with the worst tail.")
@output.json_option
def why(
    since: float | None,
    until: float | None,
    labels: Pairs,
    sandbox: str | None,
    rollouts: bool,
    fleet: bool,
    as_json: bool,
) -> None:
    """Say why the slowest operations were slow.

    It looks at the last 5 minutes, or with a label or a SANDBOX, at the whole history.
    """
    selection = select(since, until, labels, sandbox)
    if fleet:
        output.show(connect().fleet_why(rollouts=rollouts, **selection), as_json, _compare)
    else:
        output.show(connect().why(rollouts=rollouts, **selection), as_json, _explain)


def _compare(nodes: Sequence[NodeDiagnosis]) -> None:
    found = {it.node: it.diagnosis for it in nodes if it.diagnosis and it.diagnosis.count}
    for it in nodes:
        if it.problem:
            output.note(f"node {it.node} is left out: {it.problem}")
    if not found:
        raise click.ClickException(NO_MATCH)
    output.print_table(
        ["NODE", "COUNT", "P50", "P99", "SIDE", "CAUSE", "CULPRIT"],
        [
            (
                node,
                it.count,
                *(format_duration(seconds or 0.0) for seconds in (it.p50, it.p99)),
                *(
                    (None,) * 3
                    if it.verdict == "none"
                    else (it.verdict, it.causes[0].cause, it.causes[0].culprit)
                ),
            )
            for node, it in found.items()
        ],
        right={"COUNT", "P50", "P99"},
    )
    worst = max(found, key=lambda node: (found[node].verdict != "none", found[node].slow or 0.0))
    click.echo(f"\nOn {printable(worst)}:")
    _explain(found[worst])


def _clock(moment: float | None) -> str:
    local = time.localtime(moment)
    return time.strftime("%H:%M:%S" if local[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M:%S", local)


def _explain(found: Diagnosis) -> None:
    if not found.count:
        for note in found.notes:
            output.note(note)
        raise click.ClickException(NO_MATCH)
    p50, p99, slow, typical = (
        format_duration(seconds or 0.0) for seconds in (found.p50, found.p99, found.slow, found.typical)
    )
    click.secho(printable(found.summary), bold=True)
    if found.verdict != "none":
        click.echo(f"What to do: {found.causes[0].advice}.")
    counted = f"{found.count} {found.unit}{'s' if found.count > 1 else ''}"
    click.echo(f"\n{counted} from {_clock(found.since)} to {_clock(found.until)}: p50 {p50}, p99 {p99}.")
    number, mean = (f" {found.slow_count}", " on average") if found.slow_count > 1 else ("", "")
    peers = "ones outside this selection" if found.baseline == "others" else "ones"
    if found.slow_are_longest:
        usual = "" if found.verdict == "none" else f"; typical {peers}, {typical}"
        click.echo(f"The slowest{number} took {slow}{mean}{usual}.")
    else:
        click.echo(f"The{number} most delayed took {slow}{mean}; typical {peers} of that kind, {typical}.")
        click.echo("Longer ones were delayed less, for their kind.")
    for note in found.notes:
        click.echo(note)
    if found.verdict == "none":
        return
    click.echo()
    slow_column = "SLOWEST" if found.slow_are_longest else "DELAYED"
    output.print_table(
        ["CAUSE", slow_column, "TYPICAL", "EXCESS", "SHARE", "SIDE", "CULPRIT"],
        [
            (
                c.cause,
                *map(format_duration, (c.slow, c.typical, c.excess)),
                f"{c.share:.0%}",
                c.side,
                c.culprit,
            )
            for c in found.causes
            if c.share >= _LEAST_SHARE
        ],
        right={slow_column, "TYPICAL", "EXCESS", "SHARE"},
    )
    click.echo()
    output.print_table(
        ["SANDBOX", "STARTED", "WHAT", "TOOK", "CAUSE"],
        [(e.sandbox, _clock(e.start), e.what, format_duration(e.duration), e.cause) for e in found.slowest],
        right={"TOOK"},
    )
