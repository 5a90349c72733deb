"""One episode of a scripted model. It prints what the agent saw, and how it ended."""

import json
import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output

COMMANDS = (
    "python3 check.py",
    "sed -i 's/range(last)/range(last + 1)/' sums.py && python3 check.py",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff",
)

environment = DockerEnvironment(image=sys.argv[1], cwd="/testbed", env={"PAGER": "cat"})
late = environment.execute({"command": "sleep 600"}, timeout=2)
model = DeterministicModel(outputs=[make_output("", [{"command": it}]) for it in COMMANDS])
agent = DefaultAgent(model, environment, system_template="", instance_template="{{task}}", cost_limit=0)
end = agent.run("sum_to leaves out its last number")
codes = [it["extra"]["returncode"] for it in agent.messages if "returncode" in it.get("extra", {})]
environment.cleanup()
print(json.dumps({"late": late["returncode"], "codes": codes, **end}))
