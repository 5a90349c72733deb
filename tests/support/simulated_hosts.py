"""Seeded hosts that are simulated event by event: swept as labsweep would, and then given real steps.

The simulation shares nothing with labsweep's step model.
"""

import csv
import heapq
import itertools
import math
import random
from dataclasses import dataclass
from statistics import fmean

from sandboxd.model.status import HostInfo
from sandboxd.model.topology import Topology
from sandboxd.sweep import run_folder
from sandboxd.sweep.analysis.analyze import analyze
from sandboxd.sweep.analysis.cliff import density_grid
from sandboxd.sweep.analysis.search import next_to_measure
from sandboxd.sweep.plan import Plan, Training, Variant

_REAL_STEPS = 24


@dataclass(frozen=True)
class Host:
    """Busy rollouts share `cpus`. Past that, each further CPU's worth of them slows all by `thrash`."""

    seed: int
    cpus: int
    thrash: float
    spread: float
    think: float
    turns: int
    training: Training

    def rollout(self, draw):
        """Think time and CPU time, for each turn."""
        size = draw.lognormvariate(0, self.spread)
        return [
            (self.think * draw.uniform(0.5, 1.5), size * draw.lognormvariate(0, 0.2))
            for _ in range(self.turns)
        ]

    def play(self, rollouts, density, wanted):
        """Starts one whenever under `density` run. Gives the start and end of each of the first `wanted`."""
        waiting, thinking, working, starts, ends = enumerate(rollouts), [], [], {}, {}
        now = served = 0.0

        def begin(count):
            for index, turns in itertools.islice(waiting, count):
                starts[index] = now
                heapq.heappush(thinking, (now + turns[0][0], index, turns))

        begin(density)
        while len(ends) < wanted:
            load = max(1.0, len(working) / self.cpus)
            speed = 1 / (load * (1 + self.thrash * (load - 1)))
            finish = now + (working[0][0] - served) / speed if working else math.inf
            then = min(finish, thinking[0][0] if thinking else math.inf)
            now, served = then, served + (then - now) * speed
            if then < finish:
                _, index, turns = heapq.heappop(thinking)
                heapq.heappush(working, (served + turns[0][1], index, turns[1:]))
                continue
            _, index, turns = heapq.heappop(working)
            if turns:
                heapq.heappush(thinking, (now + turns[0][0], index, turns))
                continue
            if index < wanted:
                ends[index] = now
            begin(1)
        return [(starts[index], ends[index]) for index in range(wanted)]

    def at_once(self, rollouts):
        return [end for _, end in self.play(rollouts, len(rollouts), len(rollouts))]

    def real_cost(self, density):
        """Every density gets the same rollouts."""
        training, draw = self.training, random.Random(f"steps {self.seed}")
        hosts = training.hosts or math.ceil(training.rollouts / density)

        def slowest_host(batch):
            shares = filter(None, (batch[host::hosts] for host in range(hosts)))
            return max(end for share in shares for _, end in self.play(share, density, len(share)))

        def step():
            batch = [self.rollout(draw) for _ in range(training.rollouts)]
            if training.trainer == "sync":
                return slowest_host(batch)
            waves = [
                batch[start : start + hosts * density] for start in range(0, len(batch), hosts * density)
            ]
            return sum(
                slowest_host([[each[turn]] for each in wave]) for wave in waves for turn in range(self.turns)
            )

        seconds = fmean(step() for _ in range(_REAL_STEPS))
        return seconds / 3600 * (hosts * training.host_price + training.gpu_price)

    def measure(self, plan, density, repeat):
        """A pass's rows. As in a sweep, every density cycles through the repeat's tasks."""
        draw = random.Random(f"tasks {self.seed} {repeat}")
        tasks = [self.rollout(draw) for _ in range(plan.samples)]
        count = plan.rollouts_at(density)

        def task(index):
            return tasks[(index - density) % len(tasks)]

        if plan.mode == "closed":
            walls = [[end - start] for start, end in self.play(map(task, itertools.count()), density, count)]
        else:
            walls = []
            for first in range(0, count, density):
                step = [task(first + i) for i in range(density)]
                walls += zip(
                    *(self.at_once([[each[t]] for each in step]) for t in range(self.turns)), strict=True
                )
        for index, turns in enumerate(walls):
            think = sum(think for think, _ in task(index))
            listed = "|".join(str(round(wall * 1e6)) for wall in turns) if len(turns) > 1 else ""
            times = round((sum(turns) - think) * 1e6), round(think * 1e6), listed
            yield "shared", density, repeat, index // density, *times


def host(seed):
    draw = random.Random(seed)
    training = Training(
        trainer=draw.choice(["sync", "sync", "turn"]),
        batch_size=draw.choice([16, 32, 64]),
        host_price=11,
        gpu_price=draw.choice([20, 98, 400, 2000]),
        hosts=draw.choice([None, None, 2, 6]),
    )
    return Host(
        seed,
        cpus=draw.choice([4, 8, 16]),
        thrash=draw.choice([0, 0.02, 0.1]),
        spread=draw.choice([0.1, 0.4, 0.7]),
        think=draw.choice([0, 1, 4]),
        turns=draw.choice([1, 3]),
        training=training,
    )


def sweep(host, folder):
    """What `labsweep run --auto` finds, with its default plan."""
    grid = density_grid(max(1, host.cpus // 8), host.cpus * (64 if host.think else 16))
    mode = "closed" if host.training.trainer == "sync" else "turn-barrier"
    plan = Plan(variants=(Variant("shared", {}),), densities=tuple(grid), auto=True, mode=mode)
    info = HostInfo(
        hostname="", kernel="", cpu_model="", cpus=host.cpus, memory=0, virtualisation="simulated"
    )
    blank = dict.fromkeys(("sandboxd", "backend", "backend_version", "probes"), "")
    found = run_folder.Provenance(
        host=info, topology=Topology(nodes=()), settings={}, vcpus=1, guest_memory=0, **blank
    )
    run = run_folder.Run(
        id="", started_at=0, plan=plan, training=host.training, provenance=found, complete=True
    )
    untimed = dict.fromkeys(("started_at", "seconds", "finished", "generator_cpu", "generator_lag"), 0)
    density = grid[0]
    with (folder / run_folder.SAMPLES).open("w") as file:
        print("config,density,repeat,round,duration_us,think_us,turn_us", file=file)
        while density:
            for repeat in range(plan.repeats):
                csv.writer(file).writerows(host.measure(plan, density, repeat))
                run.passes.append(
                    run_folder.Pass(config="shared", density=density, repeat=repeat, label="", **untimed)
                )
            file.flush()
            run_folder.save_run(folder, run)
            config = analyze(folder, host.training).configs["shared"]
            density = next_to_measure(config, grid, 100_000, host.training)
    return config, grid


def trial(seed, folder):
    """How much more than the best density's real steps those of each choice cost, and the cells measured."""
    simulated = host(seed)
    config, grid = sweep(simulated, folder)
    costs = {density: simulated.real_cost(density) for density in {*grid, *(c.density for c in config.cells)}}
    best = min(costs.values())
    return {
        "seed": seed,
        "recommended": config.recommended_density,
        "best": min(costs, key=costs.get),
        "excess": costs[config.recommended_density] / best - 1,
        "tail_excess": costs[config.choice("tail").density] / best - 1,
        "error": config.recommended().cost_per_step / costs[config.recommended_density] - 1,
        "cells": len(config.cells),
    }
