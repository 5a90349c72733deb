"""The report: one HTML file, with no script and nothing to fetch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from msgspec.structs import replace

from sandboxd.model.sandbox import MemoryUse
from sandboxd.model.units import format_size
from sandboxd.sweep.analysis.findings import Cell, ConfigFindings, Findings, OnHosts, best_config
from sandboxd.sweep.plan import Training
from sandboxd.sweep.report import wording
from sandboxd.sweep.report.charts import (
    PALETTE,
    Line,
    Marker,
    Point,
    line_chart,
    stacked_bars,
    trade_off_chart,
)
from sandboxd.sweep.report.wording import milliseconds, number
from sandboxd.sweep.run_folder import write_whole

# A wider interval would flatten the curve that it surrounds. The table still gives it.
_WIDEST_BAND = 2.0
_CAUSE_COLOURS = {
    "create": "#e69f00",
    "destroy": "#8c6d31",
    "guest": "#0072b2",
    "run_queue": "#d55e00",
    "throttled": "#7b4fa3",
    "page_fault": "#cc79a7",
    "kvm_exit": "#009e73",
    "device_io": "#d8cb2a",
    "guest_idle": "#56b4e9",
    "dispatch": "#5d6b7d",
    "wake": "#f2a58e",
    "memory_pressure": "#8b1a3a",
    "unattributed": "#b4bcc7",
}


def write_report(path: Path, sources: Sequence[Findings]) -> None:
    write_whole(path, render(sources).encode(errors="replace"))


def render(sources: Sequence[Findings]) -> str:
    names = [Path(source.source).name for source in sources]
    if len(set(names)) < len(names):
        names = [source.source for source in sources]
    findings = sources[0] if len(sources) == 1 else _merged(dict(zip(names, sources, strict=True)))
    body = [f"<header><h1>{escape(wording.headline(findings))}</h1>"]
    body += [*(f"<p>{escape(line)}</p>" for line in wording.explanation(findings))]
    if findings.recommended_config and len(sources) == 1:
        body.append(f"<p>To use it: <code>sudo {escape(wording.apply_command(findings))}</code></p>")
    body.append("</header>")
    if findings.caveats:
        items = "".join(f"<li>{escape(caveat)}</li>" for caveat in findings.caveats)
        body.append(f"<aside><h2>Caveats</h2><ul>{items}</ul></aside>")
    order = sorted(findings.configs, key=lambda name: name != findings.recommended_config)
    body += _config_section(order[0], findings)
    if len(order) > 1:
        body += _comparison(findings)
    for name in order[1:]:
        body += _config_section(name, findings)
    body.append("<h2>How it was measured</h2>")
    for source in sources:
        pairs = [("Samples", source.source), *wording.setting(source)]
        body += ["<dl>", *(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in pairs), "</dl>"]
    body.append(
        "<p>Percentiles are nearest-rank, with 95% intervals that allow for slow rounds and repeats. The "
        f"cliff is the lowest density from which p99 stays above {findings.training.cliff_factor:g} times "
        "its low-density level by more than noise explains. Steps are resampled from whole rounds. "
        "Their ranges are 95% intervals too, from how repeats or stretches of rounds differ.</p>"
    )
    style = files(__package__).joinpath("report.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>labsweep: {escape(', '.join(names))}</title><style>{style}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _merged(sources: Mapping[str, Findings]) -> Findings:
    configs = {
        f"{run}: {name}": config for run, found in sources.items() for name, config in found.configs.items()
    }
    caveats = [f"{run}: {caveat}" for run, found in sources.items() for caveat in found.caveats]
    workloads = {replace(found.plan.workload, path=None) for found in sources.values() if found.plan}
    if len(workloads) > 1:
        caveats.insert(0, "These runs had different workloads, so their times do not compare.")
    first = next(iter(sources.values()))
    return replace(
        first, configs=configs, caveats=caveats, recommended_config=best_config(configs, first.training.aim)
    )


def _curve(config: ConfigFindings, value: Callable[[Cell], float]) -> dict[int, float]:
    return {cell.density: value(cell) for cell in config.cells}


def _cost(cell: Cell) -> float:
    return cell.outlay


def _cost_title(findings: Findings) -> str:
    training = findings.training
    if not training.priced:
        return "Host-seconds per step (--host-price and --gpu-price give its cost)"
    return f"Cost per step (hourly: host {number(training.host_price)}, GPUs {number(training.gpu_price)})"


def _config_section(name: str, findings: Findings) -> Iterator[str]:
    config, training = findings.configs[name], findings.training
    marked = (("recommended", "choice", config.recommended_density), ("cliff", "cliff", config.cliff_density))
    markers = [Marker(text, kind, density) for text, kind, density in marked if density]
    band = {
        cell.density: (cell.p99_interval_ms[0], cell.p99_interval_ms[1] or cell.p99_ms)
        for cell in config.cells
    }
    latency = [
        Line("p99, with its interval", PALETTE[1], _curve(config, lambda cell: cell.p99_ms), band),
        Line(f"slowest of {training.group_size}", PALETTE[3], _curve(config, lambda cell: cell.group_ms)),
        Line("p50", PALETTE[0], _curve(config, lambda cell: cell.p50_ms)),
    ]
    rates = [Line("one host", PALETTE[0], _curve(config, lambda cell: cell.rollouts_per_hour))]
    for other, auto in findings.configs.items():
        if not config.governed and auto.settings == {**config.settings, "density": "auto"}:
            latency.append(Line(f"p99 of {other}", PALETTE[6], _curve(auto, lambda cell: cell.p99_ms)))
            rates.append(Line(other, PALETTE[6], _curve(auto, lambda cell: cell.rollouts_per_hour)))
    limit = Marker(f"{training.cliff_factor:g} x low-density p99", "limit", config.threshold_ms)
    step = f"{training.batch_size} x {training.group_size} rollouts, {training.trainer}"
    costs = {
        cell.density: (cell.outlay / doubt, cell.outlay * doubt)
        for cell in config.cells
        if (doubt := cell.step_doubt) and doubt <= _WIDEST_BAND
    }
    yield f"<h2>{escape(name)}</h2>"
    if name != findings.recommended_config:
        yield f"<p>{escape(wording.verdict(config))}</p>"
    if config.choices:
        yield _table(wording.choices_table(config, training))
        yield "<p class=note>The cheapest step, the shortest, and one below the cliff. Ranges are of 95%.</p>"
    yield '<div class="charts">'
    yield line_chart(
        _cost_title(findings), [Line(step, PALETTE[2], _curve(config, _cost), costs)], number, markers
    )
    if all(cell.outlay for cell in config.cells):
        yield _trade_off(config, training)
    yield line_chart("Rollout latency", latency, milliseconds, markers, limit)
    if any(cell.tail_causes_ms for cell in config.cells):
        causes = {cell.density: cell.tail_causes_ms for cell in config.cells}
        yield stacked_bars("Where the slowest 5% spent their time", causes, _CAUSE_COLOURS, milliseconds)
    yield line_chart("Rollouts an hour", rates, number, markers)
    yield "</div>"
    yield _table(wording.table(config, training))
    yield _table(map(_details, config.cells))


def _trade_off(config: ConfigFindings, training: Training) -> str:
    def point(step: OnHosts) -> Point:
        hosts, ringed = wording.plural(step.hosts, "host"), step is config.recommended()
        tip = f"{hosts}: {number(step.outlay)} in {number(step.step_seconds)} s"
        return Point(step.step_seconds * 1000, step.outlay, hosts if ringed else str(step.hosts), tip, ringed)

    # A colour for each: the chosen densities, and then those that cost least.
    chosen = {choice.density for choice in config.choices}
    shown = sorted(config.cells, key=lambda cell: (cell.density not in chosen, cell.outlay))[
        : len(PALETTE) - 2
    ]
    paths = {
        f"density {cell.density}": list(
            map(point, sorted([cell, *cell.on_other_hosts], key=lambda step: step.hosts))
        )
        for cell in sorted(shown, key=lambda cell: cell.density)
    }
    title = (
        f"{'Cost' if training.priced else 'Host-seconds'} against step time; each number is a count of hosts"
    )
    return trade_off_chart(title, paths, "step time", milliseconds, number)


def _details(cell: Cell) -> dict[str, str]:
    def interval(low: float, high: float | None) -> str:
        return f"{milliseconds(low)} " + ("or more" if high is None else f"to {milliseconds(high)}")

    def memory(use: MemoryUse | None) -> str:
        return f"{format_size(use.pss)} ({format_size(use.private)})" if use else "-"

    ms, doubt = cell.step_seconds * 1000, cell.step_doubt
    return {
        "density": str(cell.density),
        "p50 interval": interval(*cell.p50_interval_ms),
        "p99 interval": interval(*cell.p99_interval_ms),
        "step interval": interval(ms / doubt, ms * doubt) if doubt else "-",
        "idle PSS (private)": memory(cell.idle_memory),
        "highest PSS (private)": memory(cell.working_memory),
        "steps/h": number(cell.steps_per_hour),
        "amplification": f"{cell.amplification:.2f}",
    }


def _comparison(findings: Findings) -> Iterator[str]:
    def lines(value: Callable[[Cell], float]) -> list[Line]:
        configs = enumerate(findings.configs.items())
        return [Line(name, PALETTE[i % len(PALETTE)], _curve(config, value)) for i, (name, config) in configs]

    def summary(name: str, config: ConfigFindings) -> dict[str, str]:
        cell = config.recommended()
        return {
            "config": name,
            "cliff": str(config.cliff_density or "none"),
            "recommended": str(config.recommended_density or "none"),
            "p99 there": milliseconds(cell.p99_ms) if cell else "-",
            "hosts": str(cell.hosts) if cell else "-",
            "steps/h": number(cell.steps_per_hour) if cell else "-",
            wording.outlay_name(findings.training): number(cell.outlay) if cell else "-",
            "binds": config.binds or "-",
        }

    yield '<h2>Side by side</h2><div class="charts">'
    yield line_chart("p99", lines(lambda cell: cell.p99_ms), milliseconds)
    yield line_chart(_cost_title(findings), lines(_cost), number)
    yield "</div>"
    yield _table(summary(name, config) for name, config in findings.configs.items())


def _table(rows: Iterable[Mapping[str, str]]) -> str:
    """A column with nothing in it is left out."""
    listed = list(rows)
    kept = [key for key in listed[0] if any(row[key] != "-" for row in listed)]
    head = "".join(f"<th>{escape(key)}</th>" for key in kept)
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(row[key])}</td>" for key in kept) + "</tr>" for row in listed
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
