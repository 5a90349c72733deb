"""The real agent, over connections that break."""

import asyncio
import itertools
import random
import socket
from contextlib import asynccontextmanager, suppress

from sandboxd.guestlink import GuestLink, dial_unix
from tests.unit import agent_rig
from tests.unit.agent_rig import launch, out, pieces, read_file

rig, link = agent_rig.rig, agent_rig.link


@asynccontextmanager
async def flaky_link(rig, budgets):
    """Each connection carries the next (bytes to the agent, bytes from it) of `budgets`, and breaks."""
    machine = await rig.start()
    machine.link.close()
    to_agent = dial_unix(str(rig.site.jails / "bubblewrap" / machine.process.name / "agent.sock"))
    loop, relays = asyncio.get_running_loop(), []

    async def pump(source, sink, budget):
        with suppress(OSError):
            while budget and (data := await loop.sock_recv(source, min(budget, 1 << 16))):
                budget -= len(data)
                await loop.sock_sendall(sink, data)
        for sock in (source, sink):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    async def relay(host, agent, up, down):
        with host, agent:
            await asyncio.gather(pump(host, agent, up), pump(agent, host, down))

    async def dial():
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        relays.append(asyncio.create_task(relay(theirs, await to_agent(), *next(budgets, (1 << 40,) * 2))))
        return ours

    flaky = GuestLink(dial, patience=120)
    try:
        yield flaky
    finally:
        flaky.close()
        await asyncio.gather(*relays)


async def test_a_running_command_survives_a_dropped_connection(link):
    script = "echo >>runs; echo before; read line; echo $line; wc -l <runs"
    running = asyncio.create_task(link.run("c", launch(script, keep_stdin=True)))
    await asyncio.sleep(0)
    await link.read("c", 0, 0)
    link.drop_connection()
    await link.write_stdin("c", b"after\n")
    assert (await running).stdout == b"before\nafter\n1\n"
    assert link.reconnects == 1


async def test_a_command_runs_once_wherever_the_connection_breaks(rig):
    plenty = 1 << 30
    # Before, inside and after the handshake; inside the request; inside its answer.
    for budget in [(n, plenty) for n in (1, 31, 33, 60, 100)] + [(plenty, n) for n in (1, 24, 25, 50, 93)]:
        async with flaky_link(rig, iter([budget] * 2)) as link:
            assert await out(link, "echo >>runs; wc -l <runs; : " + "x" * 50) == "1", budget


async def test_stdin_output_and_files_are_exact_over_many_breaks(rig):
    rng = random.Random(1)
    data = rng.randbytes(2_000_000)
    budgets = ((rng.randrange(1, 900_000), rng.randrange(1, 900_000)) for _ in itertools.count())
    async with flaky_link(rig, budgets) as link:
        await link.write_file("/workspace/f", pieces(data))
        assert (await read_file(link, "/workspace/f") == data) is True
        await link.start("c", launch(["cat"], stdin=data, keep_stdin=True, max_output=4_000_000))
        await link.write_stdin("c", data, close=True)
        assert ((await link.wait("c")).stdout == data + data) is True
        assert link.reconnects >= 10
