"""A reward function that raises on a fault of the infrastructure, rather than score it as a wrong answer.

    python examples/verl_reward.py

In verl: reward.custom_reward_function.path=examples/verl_reward.py
"""

import asyncio
import json

from sandboxd import AsyncClient, SandboxdError

TIMEOUT = 10
ATTEMPTS = 3


async def passes(client: AsyncClient, code: str, stdin: str, expected: str) -> bool:
    attempts_left = ATTEMPTS
    while True:
        try:
            async with client.create("python", labels={"role": "reward"}) as box:
                # As bytes in a file, no text of the model's can make the request a bad one.
                await box.write("main.py", code.encode(errors="surrogatepass"))
                result = await box.exec(["python3", "main.py"], stdin=stdin, timeout=TIMEOUT)
        except SandboxdError as error:
            if error.origin == "sandbox":  # the program's own doing
                return False
            attempts_left -= 1
            if not (error.retryable and attempts_left):
                raise
        else:
            # A time-out, a crash or a lack of memory is the program's own doing, and so a result.
            return result.ok and result.stdout.decode(errors="replace").split() == expected.split()


async def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: object) -> float:
    """The share of the cases that pass. `ground_truth` is JSON with `inputs` and `outputs`."""
    code = solution_str.rpartition("```python")[2].partition("```")[0]
    tests = json.loads(ground_truth)
    cases = list(zip(tests["inputs"], tests["outputs"], strict=True))
    async with AsyncClient() as client, asyncio.TaskGroup() as group:
        verdicts = [group.create_task(passes(client, code, *case)) for case in cases]
    return sum(verdict.result() for verdict in verdicts) / len(cases)


if __name__ == "__main__":
    doubling = json.dumps({"inputs": ["2", "21"], "outputs": ["4", "42"]})
    for answer in ("print(2 * int(input()))", "print(int(input()) ** 2)"):
        print(asyncio.run(compute_score("demo", f"```python\n{answer}\n```", doubling)), answer)
