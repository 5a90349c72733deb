"""Runs beside the daemons, with only the standard library: callers of Docker's API, each with a container.

Arguments: the socket, the image and the number of callers. It prints each call's seconds, and each phase's.
"""

import asyncio
import json
import sys
import time

EXECS = 2


async def call(method: str, path: str, body: object = None, *, upgrade: bool = False) -> bytes:
    reader, writer = await asyncio.open_unix_connection(sys.argv[1])
    data = b"" if body is None else json.dumps(body).encode()
    head = (
        f"{method} /v1.41{path} HTTP/1.{int(upgrade)}\r\nHost: docker\r\nContent-Type: application/json\r\n"
    )
    head += "Connection: Upgrade\r\nUpgrade: tcp\r\n" * upgrade
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    status, _, reply = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    if int(status.split()[1]) >= 300:
        raise RuntimeError(f"{method} {path}: {reply!r}")
    return reply


async def start(name: str) -> None:
    limits = {"NetworkMode": "none", "Memory": 128 << 20}
    config = {"Image": sys.argv[2], "Cmd": ["/bin/sleep", "7200"], "HostConfig": limits}
    await call("POST", f"/containers/create?name={name}", config)
    await call("POST", f"/containers/{name}/start")


async def execute(name: str) -> None:
    config = {"Cmd": ["/bin/sh", "-c", "echo right; exit 3"], "AttachStdout": True, "AttachStderr": True}
    made = json.loads(await call("POST", f"/containers/{name}/exec", config))["Id"]
    output = await call("POST", f"/exec/{made}/start", {}, upgrade=True)
    if (output[8:], json.loads(await call("GET", f"/exec/{made}/json"))["ExitCode"]) != (b"right\n", 3):
        raise RuntimeError(f"a wrong result: {output!r}")


async def remove(name: str) -> None:
    await call("DELETE", f"/containers/{name}?force=1")


async def main() -> None:
    phases = {}
    for phase, step, times in (("start", start, 1), ("exec", execute, EXECS), ("remove", remove, 1)):

        async def caller(name: str, step=step, times=times) -> list[float]:
            marks = [time.monotonic()]
            for _ in range(times):
                await step(name)
                marks.append(time.monotonic())
            return [after - before for before, after in zip(marks, marks[1:], strict=False)]  # noqa: RUF007

        began = time.monotonic()
        each = await asyncio.gather(*(caller(f"bench-{number}") for number in range(int(sys.argv[3]))))
        phases[phase] = {"calls": [it for some in each for it in some], "whole": time.monotonic() - began}
    print(json.dumps(phases))


if __name__ == "__main__":
    asyncio.run(main())
