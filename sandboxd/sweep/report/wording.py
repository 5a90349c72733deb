"""Findings in words and table cells, for the terminal and the report alike."""

import shlex
from pathlib import Path

from sandboxd.model.units import format_duration, format_size
from sandboxd.sweep.analysis.findings import Cell, ConfigFindings, Findings, Saving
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


def outlay_name(training: Training) -> str:
    return "cost/step" if training.priced else "host-seconds/step"


def choices_table(config: ConfigFindings, training: Training) -> list[dict[str, str]]:
    """Ranges are 95% intervals."""

    def ranged(value: float, doubt: float | None, unit: str = "") -> str:
        return f"{number(value)}{unit}" + (
            f" ({number(value / doubt)} to {number(value * doubt)})" if doubt else ""
        )

    def saved(saving: Saving | None) -> str:
        if saving is None:
            return "-"
        sign, word = (1, "less") if saving.share >= 0 else (-1, "more")
        ends = " to ".join(f"{end:z,.0%}" for end in sorted(sign * end for end in saving.interval or ()))
        return f"{sign * saving.share:,.0%} {word} ({ends or 'range unknown'})"

    rows = []
    for choice in config.choices:
        cell = config.at(choice.density)
        note = "recommended" if choice.objective == training.aim else ""
        rows.append(
            {
                "objective": choice.objective,
                "density": str(cell.density),
                "hosts": str(cell.hosts),
                "step": ranged(cell.step_seconds, cell.step_doubt, " s"),
                outlay_name(training): ranged(cell.outlay, cell.step_doubt),
                f"{'cost' if training.priced else 'host time'} against tail": saved(choice.cost_saving),
                "time against tail": saved(choice.time_saving),
                "notes": f"needs {choice.samples_needed} samples" if choice.samples_needed else note,
            }
        )
    return rows


def apply_command(findings: Findings) -> str:
    """With every option that `apply` needs to come to the same recommendation."""
    words = ["labsweep", "apply", findings.source]
    for name in Training.__struct_fields__:
        if (value := getattr(findings.training, name)) != getattr(findings.saved_training, name):
            words += [f"--{name.replace('_', '-')}", str(value).removesuffix(".0")]
    return shlex.join(words)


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
    waves = training.rollouts / (cell.hosts * cell.density)
    in_waves = f" in {number(round(waves, 1))} waves" if waves >= 1.05 else ""
    lines = [
        verdict(config),
        f"A step of {training.batch_size} x {training.group_size} rollouts{turns} that "
        f"{_WAITS[training.trainer]} takes {milliseconds(cell.step_seconds * 1000)} on "
        f"{plural(cell.hosts, 'host')}{in_waves}, {cell.amplification:.1f} times the mean rollout: "
        f"{number(cell.steps_per_hour)} steps an hour{cost}.",
    ]
    if (idle := cell.hosts - training.rollouts) > 0:
        lines.append(f"There are more hosts than rollouts, so the step leaves {plural(idle, 'host')} idle.")
    other = min(cell.on_other_hosts, key=lambda other: other.outlay, default=cell)
    if training.aim == "cost" and training.priced and other.outlay < 0.9 * cell.outlay:
        lines.append(
            f"With --hosts {other.hosts}, a step at this density would take "
            f"{milliseconds(other.step_seconds * 1000)} and cost {number(other.outlay)}."
        )
    if findings.saw_peaks and (
        peak := max((each.working_memory.private for each in config.cells if each.working_memory), default=0)
    ):
        lines.append(
            f"A sandbox was seen to hold up to {format_size(peak)} of its own, "
            f"so allow {format_size(peak * cell.density)} a host for {cell.density} of them, "
            "beside the daemon, the pools and the page cache."
        )
    return lines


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
