"""One guest's look-ups and connections."""

import asyncio
import fcntl
import socket
import struct
import termios
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import suppress
from typing import Any, cast

import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from sandboxd.host.net.proxy.log import Log
from sandboxd.host.net.proxy.messages import Grant
from sandboxd.host.net.proxy.names import NoSuchName, Refused, Unreachable, addresses_of
from sandboxd.host.net.proxy.protocols import Opening, OtherName, read_opening, unchanged

# Each holds buffers and descriptors of a process that all guests share.
_MOST_AT_ONCE = 256
_LONGEST_QUERY = 512
_TTL = 30
_OPENING_SECONDS = 60.0
_CONNECT_SECONDS = 10.0
_FLUSH_SECONDS = 0.2
_SO_ORIGINAL_DST = 80
_SOCKADDR_IN = struct.Struct("!2xH4s8x")


class Guest(asyncio.DatagramProtocol):
    def __init__(self, grant: Grant) -> None:
        self.log = Log()
        self._grant = grant
        self._look_ups: set[asyncio.Task[None]] = set()
        self._connections: set[asyncio.Task[None]] = set()
        #: Each connection's name and port, once known.
        self._targets: dict[asyncio.Task[None], tuple[str, int]] = {}
        self._sockets: list[asyncio.Server | asyncio.BaseTransport] = []

    async def listen(self, connections: socket.socket, queries: socket.socket) -> None:
        self._sockets.append(
            await asyncio.start_server(self._accept, sock=connections, backlog=_MOST_AT_ONCE)
        )
        await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, sock=queries)

    async def change(self, grant: Grant) -> None:
        self._grant = grant
        await _cancel(task for task, target in self._targets.items() if not grant.covers(*target))

    async def close(self) -> None:
        for each in self._sockets:
            each.close()
        self._grant = Grant((), self._grant.around)  # for a connection that has just been accepted
        await _cancel(self._look_ups | self._connections)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._sockets.append(transport)
        self._replies = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, sender: tuple[str, int]) -> None:
        if len(data) <= _LONGEST_QUERY and len(self._look_ups) < _MOST_AT_ONCE:
            _start(self._answer(data, sender), self._look_ups)

    async def _answer(self, data: bytes, sender: tuple[str, int]) -> None:
        """Nothing of the query but its name is passed on."""
        try:
            query = dns.message.from_wire(data, question_only=True)
            reply, (question,) = dns.message.make_response(query, recursion_available=True), query.question
        except (dns.exception.DNSException, ValueError):
            return
        name = question.name.to_text(omit_final_dot=True).lower()
        try:
            addresses = await addresses_of(name, None, self._grant)
        except (Refused, Unreachable) as error:
            self.log.add(name, None, "dns", not isinstance(error, Refused), str(error))
            # Told that there is no such name, a program gives up at once.
            for_good = isinstance(error, Refused | NoSuchName)
            reply.set_rcode(dns.rcode.NXDOMAIN if for_good else dns.rcode.SERVFAIL)
        else:
            self.log.add(name, None, "dns", True)
            if question.rdtype == dns.rdatatype.A:
                reply.answer.append(dns.rrset.from_text_list(question.name, _TTL, "IN", "A", addresses))
        self._replies.sendto(reply.to_wire(), sender)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            original = writer.get_extra_info("socket").getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        except OSError:  # it has gone already
            _reset(writer)
            return
        port, packed = _SOCKADDR_IN.unpack(original)
        if len(self._connections) < _MOST_AT_ONCE:
            task = _start(self._serve(reader, writer, socket.inet_ntoa(packed), port), self._connections)
            task.add_done_callback(lambda _: self._targets.pop(task, None))
            task.add_done_callback(lambda _: _reset(writer))
        else:
            self.log.add(socket.inet_ntoa(packed), port, "tcp", False, "too many connections")
            _reset(writer)

    async def _serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str, port: int
    ) -> None:
        """The `address` that the guest dialled is only logged. The proxy looks the name up for itself."""
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                opening = await read_opening(reader)
        except (Refused, OSError) as error:
            self.log.add(
                address, port, "tcp", False, str(error) if isinstance(error, Refused) else "it named no host"
            )
            return
        name, protocol = opening.name, opening.protocol
        self._targets[cast(asyncio.Task[None], asyncio.current_task())] = name, port
        try:
            server = await _connect(await addresses_of(name, port, self._grant), port)
        except (Refused, Unreachable) as error:
            self.log.add(name, port, protocol, not isinstance(error, Refused), str(error))
            if protocol == "http":
                await _explain(writer, error)
            return
        self.log.add(name, port, protocol, True)
        try:
            await _relay(opening, writer, *server)
        except* OtherName as errors:
            other = cast(OtherName, errors.exceptions[0]).name
            self.log.add(other, port, protocol, False, "on a connection to another name")
        except* Refused as errors:
            self.log.add(name, port, protocol, False, str(errors.exceptions[0]))
        except* (OSError, RuntimeError):  # uvloop raises the second for a write after the peer's reset
            pass
        finally:
            _reset(server[1])


def _start(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> asyncio.Task[None]:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    return task


async def _cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    if cancelled := [task for task in tasks if task.cancel()]:
        await asyncio.wait(cancelled)


async def _connect(addresses: list[str], port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for address in addresses:
        with suppress(OSError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await asyncio.open_connection(address, port)
    raise Unreachable("the server took no connection")


async def _relay(
    opening: Opening,
    to_guest: asyncio.StreamWriter,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    async with asyncio.TaskGroup() as both:
        both.create_task(_copy(opening.stream, writer))
        both.create_task(_copy(unchanged(reader), to_guest))
    # The kernel would go on sending a closed socket's last bytes, even to the slot's next guest.
    while _is_sending(to_guest):
        await asyncio.sleep(_FLUSH_SECONDS)
    for each in (writer, to_guest):
        each.close()
        await each.wait_closed()


def _is_sending(writer: asyncio.StreamWriter) -> bool:
    link = writer.get_extra_info("socket")
    if writer.is_closing() or link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise ConnectionResetError
    unacknowledged = fcntl.ioctl(link.fileno(), termios.TIOCOUTQ, bytes(4))
    return any(unacknowledged) or writer.transport.get_write_buffer_size() > 0


async def _copy(stream: AsyncIterator[bytes], writer: asyncio.StreamWriter) -> None:
    async for data in stream:
        writer.write(data)
        await writer.drain()
    writer.write_eof()


async def _explain(writer: asyncio.StreamWriter, error: Exception) -> None:
    status = "403 Forbidden" if isinstance(error, Refused) else "502 Bad Gateway"
    body = f"sandboxd: {error}\n"
    with suppress(OSError, RuntimeError):
        writer.write(
            f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        writer.close()
        await writer.wait_closed()


def _reset(writer: asyncio.StreamWriter) -> None:
    """Unless it is closed already. A plain close would pass a cut download off as a whole one."""
    if not writer.is_closing():
        with suppress(OSError):
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
    writer.transport.abort()
