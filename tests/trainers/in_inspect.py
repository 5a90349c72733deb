"""`self-check USER` runs Inspect's checks and prints the failures as JSON. `eval` prints a task's score."""

import asyncio
import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from inspect_ai.util._sandbox import self_check

from sandboxd.inspect_provider import SandboxdConfig, SandboxdEnvironment

# The checks make their users with these, which the python template lacks.
TOOLS = {
    "adduser": '[ "$1" = --help ] || echo "$4:x:2000:2000::/:" >>/etc/passwd',
    "userdel": 'sed -i "/^$2:/d" /etc/passwd',
}


async def check(user):
    config, failures = None if user == "root" else SandboxdConfig(user=user), {}
    environments = await SandboxdEnvironment.sample_init("self-check", config, {})
    try:
        for name, script in TOOLS.items():
            path = f"/usr/local/sbin/{name}"
            await environments["default"].write_file(path, f"#!/bin/sh\n{script}\n", user="root")
            await environments["default"].exec(["chmod", "755", path], user="root")
        for name in self_check.__all__:
            try:
                await getattr(self_check, name)(environments["default"])
            except Exception as error:
                failures[name] = repr(error)[:300]
    finally:
        await SandboxdEnvironment.sample_cleanup("self-check", config, environments, False)
    print(json.dumps({"checks": len(self_check.__all__), "failures": failures}))


@solver
def run_the_file():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "answer.sh"])).stdout
        return state

    return solve


def evaluate():
    samples = [
        Sample(input="?", target=user, files={"answer.sh": "whoami"}, sandbox=spec)
        for user, spec in (
            ("root", "sandboxd"),
            ("user", SandboxEnvironmentSpec("sandboxd", SandboxdConfig(user="user"))),
        )
    ]
    (log,) = eval(
        Task(dataset=samples, solver=run_the_file(), scorer=match()), model="mockllm/model", display="none"
    )
    print(log.error or log.results.scores[0].metrics["accuracy"].value)


evaluate() if sys.argv[1] == "eval" else asyncio.run(check(sys.argv[2]))
