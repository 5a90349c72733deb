"""HumanEval's reference solutions, as a workload."""

import subprocess
from pathlib import Path

from sandboxd import HostError
from sandboxd.model.recording import Turn
from sandboxd.sweep.tasks import load_tasks


def humaneval() -> list[Turn]:
    fetch = subprocess.run([Path(__file__).parents[1] / "tools/humaneval"], stdout=subprocess.PIPE, text=True)
    if fetch.returncode:
        raise HostError("tools/humaneval could not fetch the tasks")
    return [task.turns[0] for task in load_tasks(Path(fetch.stdout.strip()))]
