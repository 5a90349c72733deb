"""Does `why` name the cause that was injected, and leave the host alone when there was none?

A trial is three rollouts of one program, one of them under the injection. `why` is given only a random label.
"""

import random
import secrets
from collections import Counter

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.injections import CLEAN, INJECTIONS, Injection, rollout
from sandboxd.model.diagnosis import Diagnosis

_TRIALS_EACH = 5
_CONTROLS = 15
_ROLLOUTS = 3
_CONTROL = "clean control"
_OTHER, _NOTHING = "other", "nothing"


def trial(bench: Bench, injection: Injection, position: int) -> Diagnosis:
    labels = {"trial": secrets.token_hex(8)}
    for number in range(_ROLLOUTS):
        rollout(bench, injection if number == position else CLEAN, labels)
    return bench.client.why(since=-3600, labels=labels)


def answer(diagnosis: Diagnosis) -> str:
    """The injection whose cause and culprit both are what `why` put first."""
    if diagnosis.verdict == "none":
        return _NOTHING
    first = diagnosis.causes[0]
    named = (name for name, i in INJECTIONS.items() if i.cause == first.cause and i.culprit in first.culprit)
    return next(named, _OTHER)


def run(bench: Bench) -> Report:
    # Seeded, so that a resumed run has the same plan.
    shuffler = random.Random(0)
    names = [*INJECTIONS] * _TRIALS_EACH + [_CONTROL] * _CONTROLS
    shuffler.shuffle(names)

    def take(step: tuple[str, int]) -> Row:
        name, position = step
        diagnosis = trial(bench, INJECTIONS.get(name, CLEAN), position)
        return {
            "injected": name,
            "answer": answer(diagnosis),
            "verdict": diagnosis.verdict,
            "summary": diagnosis.summary,
            "excess": {cause.cause: cause.excess for cause in diagnosis.causes},
        }

    bench.wait_for_probes()
    bench.enter_context(bench.overriding({"pool.size": 1}))
    bench.wait_for_pool()
    return _report(bench.steps([(name, shuffler.randrange(_ROLLOUTS)) for name in names], take))


def _report(rows: list[Row]) -> Report:
    counts = Counter((row["injected"], row["answer"]) for row in rows)
    answers = [*INJECTIONS, _OTHER, _NOTHING]
    numbered = {name: f"{number} {name}" for number, name in enumerate(INJECTIONS, 1)}
    confusion = Table(
        ["INJECTED \\ NAMED", *map(str, range(1, len(INJECTIONS) + 1)), _OTHER, _NOTHING],
        [
            [numbered.get(name, name), *(counts[name, named] or None for named in answers)]
            for name in (*INJECTIONS, _CONTROL)
        ],
    )
    right = [counts[name, name] for name in INJECTIONS]
    trials = _TRIALS_EACH * len(INJECTIONS)
    blamed = sum(row["injected"] == _CONTROL and row["verdict"] == "host" for row in rows)
    targets = [
        Target("right in 90% of trials", f"{sum(right)} of {trials}", sum(right) >= 0.9 * trials),
        Target("right in 4 of 5 for each cause", f"{min(right)} at worst", min(right) >= 4),
        Target("the host blamed in no control", f"{blamed} of {_CONTROLS}", not blamed),
    ]
    return Report([confusion], targets, rows)
