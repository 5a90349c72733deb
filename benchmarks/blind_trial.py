"""Does `why` name the cause that was injected, and leave the host alone when there was none?

A trial is three rollouts of one program, one of them under the injection. `why` is given only a random label.
"""

import random
import secrets
from collections import Counter
from collections.abc import Callable, Mapping

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.injections import CLEAN, INJECTIONS, Injection, rollout
from sandboxd.model.diagnosis import Diagnosis

_TRIALS_EACH = 5
_CONTROLS = 15
_ROLLOUTS = 3
_CONTROL = "clean control"
_OTHER, _NOTHING = "other", "nothing"


Rollout = Callable[[Bench, Injection, dict[str, str]], None]


def trial(bench: Bench, injection: Injection, position: int, play: Rollout = rollout) -> Diagnosis:
    labels = {"trial": secrets.token_hex(8)}
    for number in range(_ROLLOUTS):
        play(bench, injection if number == position else CLEAN, labels)
    return bench.client.why(since=-3600, labels=labels)


def answer(diagnosis: Diagnosis, injections: Mapping[str, Injection] = INJECTIONS) -> str:
    """The injection whose cause and culprit both are what `why` put first."""
    if diagnosis.verdict == "none":
        return _NOTHING
    first = diagnosis.causes[0]
    named = (name for name, i in injections.items() if i.cause == first.cause and i.culprit in first.culprit)
    return next(named, _OTHER)


def run(bench: Bench) -> Report:
    bench.wait_for_probes()
    bench.enter_context(bench.overriding({"pool.size": 1}))
    bench.wait_for_pool()
    return run_trials(bench, INJECTIONS, rollout)


def run_trials(bench: Bench, injections: Mapping[str, Injection], play: Rollout) -> Report:
    # Seeded, so that a resumed run has the same plan.
    shuffler = random.Random(0)
    each, controls = bench.option("trials", _TRIALS_EACH), bench.option("controls", _CONTROLS)
    names = [*injections] * each + [_CONTROL] * controls
    shuffler.shuffle(names)

    def take(step: tuple[str, int]) -> Row:
        name, position = step
        diagnosis = trial(bench, injections.get(name, CLEAN), position, play)
        return {
            "injected": name,
            "answer": answer(diagnosis, injections),
            "verdict": diagnosis.verdict,
            "summary": diagnosis.summary,
            "excess": {cause.cause: cause.excess for cause in diagnosis.causes},
        }

    return _report(injections, bench.steps([(name, shuffler.randrange(_ROLLOUTS)) for name in names], take))


def _report(injections: Mapping[str, Injection], rows: list[Row]) -> Report:
    counts = Counter((row["injected"], row["answer"]) for row in rows)
    answers = [*injections, _OTHER, _NOTHING]
    numbered = {name: f"{number} {name}" for number, name in enumerate(injections, 1)}
    confusion = Table(
        ["INJECTED \\ NAMED", *map(str, range(1, len(injections) + 1)), _OTHER, _NOTHING],
        [
            [numbered.get(name, name), *(counts[name, named] or None for named in answers)]
            for name in (*injections, _CONTROL)
        ],
    )
    right = [counts[name, name] for name in injections]
    controls = sum(row["injected"] == _CONTROL for row in rows)
    trials = len(rows) - controls
    each = trials // len(injections)
    blamed = sum(row["injected"] == _CONTROL and row["verdict"] == "host" for row in rows)
    targets = [
        Target("right in 95% of trials", f"{sum(right)} of {trials}", sum(right) >= 0.95 * trials),
        Target(
            "right in 4 of 5 for each cause", f"{min(right)} of {each} at worst", min(right) >= 0.8 * each
        ),
        Target("the host blamed in no control", f"{blamed} of {controls}", not blamed),
    ]
    return Report([confusion], targets, rows)
