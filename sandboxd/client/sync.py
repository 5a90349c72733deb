"""The blocking client. Threads may share one. Most methods are in `base` and `handles`."""

from collections.abc import Iterator
from os import fspath
from threading import Event
from typing import Self, Unpack

from sandboxd.client import calls
from sandboxd.client.base import BaseClient
from sandboxd.client.blocking import Blocking, finish, iterate
from sandboxd.client.copying.copy_in import copy_in
from sandboxd.client.copying.copy_out import copy_out
from sandboxd.client.copying.guest_files import LeftOut
from sandboxd.client.forward import Forward
from sandboxd.client.handles import BaseSandbox, destroy_each, enter_block, leave_block
from sandboxd.client.handles import Command as Command
from sandboxd.client.shell import Shell, ShellOptions
from sandboxd.client.sync_transport import BlockingTransport
from sandboxd.model.sandbox import SandboxInfo


class Client(BaseClient["Sandbox"], Blocking):
    """Talks to `url`, else SANDBOXD_URL, else the local socket, with `token` or SANDBOXD_TOKEN.

    When the connection breaks, calls that are safe to repeat are sent again for `retry_for` seconds.
    `ca`, or SANDBOXD_CA, is a PEM file to trust for https. A `local` client leaves out the rest of a fleet.
    """

    _transport_type = BlockingTransport

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create(self, template: str = "python", **options: Unpack[calls.CreateOptions]) -> "Sandbox":
        """Lease a clean sandbox. A `with` block renews the lease, and destroys the sandbox at its end."""
        return finish(self._lease(calls.create(template, options)))[0]

    def create_group(self, template: str, count: int, **options: Unpack[calls.CreateOptions]) -> "Group":
        """Lease `count` sandboxes, all or none."""
        return Group(finish(self._lease(calls.create_group(template, count, options))))

    def _send(self, call: calls.Call[calls.T]) -> calls.T:
        return finish(self._call(call))

    def _sandbox(self, info: SandboxInfo) -> "Sandbox":
        return Sandbox(self, info)


class Sandbox(BaseSandbox[Command], Blocking):
    """A leased sandbox. Relative paths start at the template's workdir."""

    def __enter__(self) -> Self:
        enter_block([self])
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        finish(leave_block([self], kind))

    def command(self, command_id: str) -> Command:
        return Command(self._client, self.id, command_id)

    def read_chunks(self, path: calls.PathLike) -> Iterator[bytes]:
        """Stream a file of any size."""
        return iterate(self._client._transport.receive(calls.read(self.id, path)))

    def changes(self) -> Iterator[bytes]:
        """Stream what it has changed in its files, as the tar of an OCI layer."""
        return iterate(self._client._transport.receive(calls.changes(self.id)))

    def copy_in(
        self, source: calls.PathLike, target: calls.PathLike = ".", *, user: str | None = None
    ) -> LeftOut:
        """Copy a local directory or file in, as `sandboxctl cp` does. Returns what was left out, and why."""
        return copy_in(fspath(source), self, fspath(target), user, Event())

    def copy_out(self, source: calls.PathLike, target: calls.PathLike) -> LeftOut:
        """Copy a directory or file out, as `sandboxctl cp` does. Returns what was left out, and why."""
        return copy_out(self, fspath(source), fspath(target), Event())

    def fork(self, count: int = 1, **options: Unpack[calls.ForkOptions]) -> "Group":
        """Lease `count` copies, all or none, that go on from this one's memory, processes and disk."""
        return Group(finish(self._client._lease(calls.fork(self.id, count, options))))

    def shell(self, **options: Unpack[ShellOptions]) -> Shell:
        """One shell whose directory, variables and jobs last from line to line. Its first line starts it."""
        return Shell(self, options)

    def forward(self, port: int, *, local_port: int = 0, host: str = "127.0.0.1") -> Forward:
        """Lead a local TCP port, by default any free one, to `port` in the sandbox. Close it after use."""
        return Forward(self._client._endpoint, self._path, port, local_port, host)


class Group(list[Sandbox]):
    """Sandboxes that were admitted together. A `with` block renews and then destroys them all."""

    def __enter__(self) -> Self:
        self._held = list(self)
        enter_block(self)
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        finish(leave_block(self._held, kind))

    def destroy(self) -> None:
        """End every member. Doing so again is no error."""
        finish(destroy_each(self))
