"""`labsweep-steps` at native speed, with commands whose cost the machine's drift cannot change."""

import json

from benchmarks.auto_density_bubblewrap import daemon_on_two_cpus
from benchmarks.drifting_load import cpu_burn
from benchmarks.frame import Bench, Report
from benchmarks.labsweep_steps import compare

NATIVE = True

_CPU_MILLISECONDS = (100, 150, 200, 300)


def run(bench: Bench) -> Report:
    daemon = daemon_on_two_cpus(bench)
    tasks = daemon.folder / "tasks.jsonl"
    tasks.write_text("".join(json.dumps(cpu_burn(1000 * each)) + "\n" for each in _CPU_MILLISECONDS))
    return compare(bench, f"--tasks={tasks}", daemon.env)
