"""The recommended density against its rivals, as real steps on a bubblewrap daemon with two CPUs.

This machine is the trainer's one host. A step's rollouts ask at once, and the daemon admits them in waves.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from benchmarks.auto_density_bubblewrap import daemon_on_two_cpus
from benchmarks.drifting_load import cpu_burn
from benchmarks.frame import Bench, Report, Row, Table, Target
from sandboxd import AsyncClient

NATIVE = True

_DENSITIES = (2, 4, 8, 16, 32)
_CPU_MILLISECONDS = (20, 30, 40, 70)
_THINK = 0.3
_ROLLOUTS, _STEPS = 48, 4
_HOST_PRICE, _GPU_PRICE = 11, 98
_SWEEP = (
    f"--densities={','.join(map(str, _DENSITIES))} --think={_THINK}s --samples=100 --repeats=1 --hosts=1 "
    f"--batch-size={_ROLLOUTS // 8} --group-size=8 --host-price={_HOST_PRICE} --gpu-price={_GPU_PRICE} --json"
)


async def _step(url: str, commands: list[str], seed: int) -> float:
    draw = random.Random(seed)

    async def rollout(command: str, think: float) -> None:
        async with client.create(timeout=300) as box:
            await asyncio.sleep(think)
            if not (await box.exec(command)).ok:
                raise RuntimeError("a rollout failed")

    async with AsyncClient(url) as client:
        began = time.monotonic()
        await asyncio.gather(
            *(rollout(draw.choice(commands), _THINK * draw.uniform(0.5, 1.5)) for _ in range(_ROLLOUTS))
        )
        return time.monotonic() - began


def run(bench: Bench) -> Report:
    load_before = os.getloadavg()[0]
    daemon = daemon_on_two_cpus(bench)
    bench.client = bench.enter_context(daemon.client())
    commands = [cpu_burn(1000 * each) for each in _CPU_MILLISECONDS]
    tasks = daemon.folder / "tasks.jsonl"
    tasks.write_text("".join(json.dumps(command) + "\n" for command in commands))
    labsweep = [Path(sys.executable).with_name("labsweep"), "run", *_SWEEP.split()]
    printed = subprocess.check_output(
        [*labsweep, "--tasks", tasks, "-o", daemon.folder / "sweep"], env=daemon.env
    )
    (config,) = json.loads(printed)["configs"].values()

    def take(step: tuple[int, int]) -> Row:
        seed, density = step
        with bench.overriding({"density": density}):
            bench.wait_for_pool()
            return {"density": density, "seconds": asyncio.run(_step(daemon.url, commands, seed))}

    # Densities take turns, so that a drift of the machine falls on all.
    steps = bench.steps([(seed, density) for seed in range(_STEPS) for density in _DENSITIES], take)
    hourly = _HOST_PRICE + _GPU_PRICE
    real = {
        d: fmean(row["seconds"] for row in steps if row["density"] == d) * hourly / 3600 for d in _DENSITIES
    }
    rows = [
        [
            cell["density"],
            f"{cell['cost_per_step']:.4f}",
            f"{real[cell['density']]:.4f}",
            " ".join(it["objective"] for it in config["choices"] if it["density"] == cell["density"]),
        ]
        for cell in config["cells"]
    ]
    excess = real[config["recommended_density"]] / min(real.values()) - 1
    measured = f"{excess:.1%} more (the load average was {load_before:.1f} at the start)"
    return Report(
        [Table(["DENSITY", "PREDICTED COST", "REAL COST", "CHOSEN FOR"], rows)],
        [Target("the recommendation costs within 5% of the best", measured, excess <= 0.05)],
        steps,
    )
