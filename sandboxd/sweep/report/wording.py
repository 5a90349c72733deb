"""Findings in words and table cells, for the terminal and the report alike."""

from pathlib import Path

from sandboxd.model.units import format_duration, format_size
from sandboxd.sweep.analysis.findings import Cell, ConfigFindings, Findings
from sandboxd.sweep.plan import Training

_WAITS = {
    "sync": "waits for every rollout",
    "turn": "waits for every rollout at each turn",
    "async": "waits for each group alone",
}
_MODES = {
    "closed": "closed loop",
    "open": "open loop",
    "barrier": "barrier steps",
    "turn-barrier": "barrier at each turn",
}


def number(value: float) -> str:
    """Three figures or more, and never an exponent."""
    places = next((i for i in range(9) if abs(value) >= 10 ** (2 - i)), 0)
    text = f"{value:,.{places}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def milliseconds(ms: float) -> str:
    return f"{number(ms)} ms" if ms < 1000 else f"{number(ms / 1000)} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def notes(config: ConfigFindings, cell: Cell) -> str:
    remarks = {
        "recommended": cell.density == config.recommended_density,
        "cliff": cell.density == config.cliff_density,
        plural(cell.changed_verdicts, "changed verdict"): cell.changed_verdicts,
        plural(cell.errors, "error"): cell.errors,
        plural(cell.timeouts, "time-out"): cell.timeouts,
        f"{cell.retries} retried": cell.retries,
        f"limit {cell.limit}": cell.limit,
        "few samples": cell.few_samples,
        "generator-bound": cell.generator_bound,
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)


def table(config: ConfigFindings, training: Training) -> list[dict[str, str]]:
    rows = []
    for cell in config.cells:
        row = {
            "density": str(cell.density),
            "samples": f"{cell.samples:,}",
            "p50": milliseconds(cell.p50_ms),
            "p99": milliseconds(cell.p99_ms),
            "rollouts/h": f"{cell.rollouts_per_hour:,.0f}",
            f"slowest of {training.group_size}": milliseconds(cell.group_ms),
            "step": milliseconds(cell.step_seconds * 1000),
            "hosts": str(cell.hosts),
        }
        if cell.cost_per_step is not None:
            row["cost/step"] = number(cell.cost_per_step)
        rows.append({**row, "notes": notes(config, cell)})
    return rows


def headline(findings: Findings) -> str:
    if (name := findings.recommended_config) is None:
        return "No density can be recommended"
    return f"Recommended: density {findings.configs[name].recommended_density} with {name}"


def explanation(findings: Findings) -> list[str]:
    if (name := findings.recommended_config) is None:
        return [f"{name}: {config.reason}." for name, config in findings.configs.items()]
    config, training = findings.configs[name], findings.training
    cell = config.recommended()
    assert cell
    turns = f" of {plural(training.turns, 'turn')}" if training.turns else ""
    cost = "" if cell.cost_per_step is None else f", at a cost of {number(cell.cost_per_step)} each"
    return [
        verdict(config),
        f"A step of {training.batch_size} x {training.group_size} rollouts{turns} that "
        f"{_WAITS[training.trainer]} takes {milliseconds(cell.step_seconds * 1000)} on "
        f"{plural(cell.hosts, 'host')}, {cell.amplification:.1f} times the mean rollout: "
        f"{number(cell.steps_per_hour)} steps an hour{cost}.",
    ]


def verdict(config: ConfigFindings) -> str:
    return " ".join(f"{text[:1].upper()}{text[1:]}." for text in (config.reason, config.binds_reason))


def setting(findings: Findings) -> list[tuple[str, str]]:
    """Where and how it was measured."""
    plan, found = findings.plan, findings.provenance
    if not (plan and found):
        return []
    host, workload = found.host, plan.workload
    think = f", {format_duration(workload.think)} of think time a turn" if workload.think else ""
    return [
        (
            "Host",
            f"{host.hostname} ({host.virtualisation}): {plural(host.cpus, 'CPU')}, "
            f"{plural(len(found.topology.nodes), 'node')}, {format_size(host.memory)}, {host.cpu_model}",
        ),
        (
            "Software",
            f"Linux {host.kernel}, sandboxd {found.sandboxd}, {found.backend} {found.backend_version}, "
            f"probes {found.probes}",
        ),
        ("Template", f"{plan.template}: {plural(found.vcpus, 'vCPU')}, {format_size(found.guest_memory)}"),
        ("Workload", (Path(workload.path).name if workload.path else workload.kind) + think),
        ("Method", f"{_MODES[plan.mode]}, {plural(plan.repeats, 'repeat')}, seed {plan.seed}"),
    ]
