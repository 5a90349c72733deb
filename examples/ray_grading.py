"""Ray tasks that grade through a fleet. Every worker uses the same address.

    pip install ray .
    SANDBOXD_URL=http://sandboxd:7070 SANDBOXD_TOKEN=... python examples/ray_grading.py

With RAY_ADDRESS set it joins that cluster, whose workers need the package sandboxd too.
"""

import os
import secrets
from collections import Counter

import ray

from sandboxd import Client, DaemonUnavailable, HostOverloaded, SandboxLost

GROUPS = 12
# Stand-ins for a policy's samples: two right, one wrong and one that never ends.
ANSWERS = (
    "print(int(input()) * {n})",
    "x = int(input()); print(sum(x for _ in range({n})))",
    "print(int(input()) + {n})",
    "while True: pass",
)


# A fault of the infrastructure, such as NodeLost, runs the task again. It never becomes a reward.
@ray.remote(num_cpus=0.25, max_retries=3, retry_exceptions=[SandboxLost, HostOverloaded, DaemonUnavailable])
def grade(run: str, prompt: int, code: str) -> tuple[float, str]:
    labels = {"run": run, "prompt": str(prompt)}
    with Client() as client, client.create("python", group=f"{run}/{prompt}", labels=labels) as box:
        box.write("main.py", code)
        result = box.exec(["python3", "main.py"], stdin="7", timeout=3)
    return float(result.ok and result.stdout.split() == [b"%d" % (7 * prompt)]), box.id


def main() -> None:
    settings = {name: value for name, value in os.environ.items() if name.startswith("SANDBOXD_")}
    ray.init(runtime_env={"env_vars": settings})
    run = secrets.token_hex(4)
    groups = {n: [grade.remote(run, n, code.format(n=n)) for code in ANSWERS] for n in range(GROUPS)}
    with Client() as client:
        try:
            names = {member.id_prefix: member.name for member in client.fleet_status().members}
            for prompt, tasks in groups.items():
                rewards, ids = zip(*ray.get(tasks), strict=True)
                nodes = Counter(names.get(sandbox.rpartition("-")[0]) for sandbox in ids)
                print(f"prompt {prompt:2}: rewards {list(rewards)} on {dict(nodes)}")
        finally:
            client.destroy_all({"run": run})  # on every node, those of workers that were killed


if __name__ == "__main__":
    main()
