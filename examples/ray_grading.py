"""Ray tasks that grade through a fleet. Every worker uses the same address.

    pip install ray .
    SANDBOXD_URL=http://sandboxd:7070 SANDBOXD_TOKEN=... python examples/ray_grading.py

With RAY_ADDRESS set it joins that cluster, whose workers need the package sandboxd too.
"""

import secrets
from collections import Counter

import ray

from sandboxd import Client, SandboxdError

GROUPS = 12
ATTEMPTS = 4
# Stand-ins for a policy's samples: two right, one wrong and one that never ends.
ANSWERS = (
    "print(int(input()) * {n})",
    "x = int(input()); print(sum(x for _ in range({n})))",
    "print(int(input()) + {n})",
    "while True: pass",
)


@ray.remote(num_cpus=0.25)
def grade(client: Client, run: str, prompt: int, code: str) -> tuple[float, str]:
    """A fault of the host, such as NodeLost, runs the rollout again. It never becomes a reward."""
    labels = {"run": run, "prompt": str(prompt)}
    attempts_left = ATTEMPTS
    while True:
        try:
            with client.create("python", group=f"{run}/{prompt}", labels=labels) as box:
                # As bytes in a file, no text of the model's can make the request a bad one.
                box.write("main.py", code.encode(errors="surrogatepass"))
                result = box.exec(["python3", "main.py"], stdin="7", timeout=3)
            return float(result.ok and result.stdout.split() == [b"%d" % (7 * prompt)]), box.id
        except SandboxdError as error:
            if error.origin == "sandbox":
                return 0.0, box.id
            attempts_left -= 1
            if not (error.retryable and attempts_left):
                raise


def main() -> None:
    ray.init()
    run = secrets.token_hex(4)
    with Client() as client:  # it takes its address and token along to the workers
        groups = {
            n: [grade.remote(client, run, n, code.format(n=n)) for code in ANSWERS] for n in range(GROUPS)
        }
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
