import json
import shutil

import pytest

from tests.support.local import CHECKOUT

pytestmark = pytest.mark.long


def test_harbor_builds_our_task_and_scores_its_solution(run_in, image, client, tmp_path):
    task = shutil.copytree(CHECKOUT / "examples/harbor_task", tmp_path / "task")
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace("debian:bookworm-slim", image))
    for agent, reward in (("oracle", 1), ("nop", 0)):
        run_in("harbor", "harbor", "run", "-p", task, "-a", agent, "-e", "e2b", "-o", agent, "--yes")
        (result,) = (json.loads(path.read_text()) for path in tmp_path.glob(f"{agent}/*/*/result.json"))
        assert result["exception_info"] is None, result["exception_info"]["exception_traceback"]
        assert result["verifier_result"]["rewards"] == {"reward": reward}
    assert client.list() == []
