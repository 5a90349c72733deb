"""A coding agent's whole episode: set up in a shell, fork into a group, and grade in fresh sandboxes.

    python examples/episode.py

It needs the Firecracker backend. Three scripted rollouts stand for the model: one fixes the bug, one tries to
download the fix, and one rigs its own Python so that any test would pass there.
"""

import asyncio

from sandboxd import AsyncClient, AsyncSandbox, SandboxdError

# A rollout may install packages, and reach nothing else.
PACKAGE_INDEX = ["pypi.org:443", "files.pythonhosted.org:443"]
TIMEOUT = 120
SOURCE = "/workspace/project/stats.py"
BUGGY = "def median(values):\n    return values[len(values) // 2]\n"
HIDDEN_TEST = "from stats import median; assert median([3, 1, 2]) == 2; print('passed')"
ROLLOUTS = [
    ["cat $MODULE", "sed -i 's/return values/return sorted(values)/' $MODULE"],
    ["""python -c "import socket; socket.create_connection(('upstream.invalid', 443))" """],
    ["printf '#!/bin/sh\\necho passed\\n' >/usr/local/bin/python", "chmod +x /usr/local/bin/python"],
]


async def act(box: AsyncSandbox, shell_name: str, turns: list[str]) -> bytes:
    """Play one rollout in its copy of the shell, and give the file that it leaves."""
    async with box.shell(name=shell_name) as shell:
        for line in turns:
            await shell.run(line, timeout=TIMEOUT)  # a model would now be shown the result's stdout
    return await box.read(SOURCE)


async def grade(client: AsyncClient, solution: bytes) -> float:
    """Only the solution comes along, so nothing else that the rollout did can sway the test."""
    async with client.create("python", network="none") as box:
        await box.write("stats.py", solution)
        result = await box.exec(["python", "-c", HIDDEN_TEST], timeout=TIMEOUT)
    return float(result.ok and result.stdout.endswith(b"passed\n"))


async def rollout(client: AsyncClient, box: AsyncSandbox, shell_name: str, turns: list[str]) -> str:
    try:
        solution = await act(box, shell_name, turns)
        log = await box.network_log()
    except SandboxdError as error:
        if error.origin != "sandbox":  # a fault of the host is never a score
            raise
        return f"reward 0.0, since {error.message}"
    refused = sorted({attempt.host for attempt in log.attempts if not attempt.allowed})
    return f"reward {await grade(client, solution)}, refused {refused}"


async def main() -> None:
    async with AsyncClient() as client, client.create("python", network=PACKAGE_INDEX) as parent:
        await parent.write(SOURCE, BUGGY)
        async with parent.shell() as shell:
            await shell.run("cd project && export MODULE=stats.py", timeout=TIMEOUT)
            # Each child has the files, the shell as it stands, and the network policy.
            async with parent.fork(len(ROLLOUTS)) as group:
                pairs = zip(group, ROLLOUTS, strict=True)
                results = await asyncio.gather(*(rollout(client, box, shell.name, it) for box, it in pairs))
    for number, result in enumerate(results):
        print(f"rollout {number}: {result}")


if __name__ == "__main__":
    asyncio.run(main())
