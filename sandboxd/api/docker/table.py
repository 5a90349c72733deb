"""This host's containers, by id and by name."""

import asyncio
import fnmatch
import re
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import msgspec
from aiohttp import web

from sandboxd.api.docker.container import Container
from sandboxd.api.docker.log import Log
from sandboxd.api.docker.peers import named_elsewhere, with_prefix_elsewhere
from sandboxd.api.docker.record import VERSION, Record, container_id, sandbox_id_in
from sandboxd.background import Background
from sandboxd.errors import Conflict, InvalidRequest, NotFound, SandboxCrashed, SandboxdError
from sandboxd.host import journal
from sandboxd.host.files import names_in, own_folder, remove_tree
from sandboxd.recent import Recent
from sandboxd.service import OtherHost, Sandboxes

_SWEEP_SECONDS = 10.0
_FAILURES_KEPT = 4096
_SHORT_ID = 12
_HEX = re.compile("[0-9a-f]{1,64}")


def name_in_use(name: str, holder: str) -> Conflict:
    return Conflict(
        f'Conflict. The container name "/{name}" is already in use by container "{holder}"',
        "remove that container, or choose another name",
    )


class Containers:
    """A container lasts as long as its sandbox, unless its own code crashed that."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes, self._work = sandboxes, Background()
        # Records end with the sandboxes, at a reboot. Logs are too large for memory.
        self._records = sandboxes.host.config.runtime_dir / "containers"
        self._logs = sandboxes.host.config.store / "container-logs"
        self._by_sandbox: dict[str, Container] = {}
        self._by_name: dict[str, Container] = {}
        self._reserved: set[str] = set()
        #: Why those that nobody removed are gone, by name and by short id.
        self._failures: OrderedDict[str, str] = OrderedDict()
        #: Execs on other hosts whose output broke off on its way here. Those hosts may have seen no fault.
        self.cut_execs: Recent[str, SandboxdError] = Recent(_FAILURES_KEPT)

    def __iter__(self) -> Iterator[Container]:
        return iter([it for it in self._by_sandbox.values() if self._lives(it)])

    @asynccontextmanager
    async def open(self) -> AsyncIterator["Containers"]:
        try:
            await self._recover()
            self._work.start(self._sweep())
            yield self
        finally:
            await self._work.cancel()
            for container in self._by_sandbox.values():
                container.close()

    @contextmanager
    def reserved(self, name: str) -> Iterator[None]:
        """For a create, which may wait for room."""
        self._require_free(name)
        if name in self._reserved:
            raise name_in_use(name, "that is being created")
        self._reserved.add(name)
        try:
            yield
        finally:
            self._reserved.remove(name)

    def add(self, record: Record) -> None:
        self._require_free(record.name)
        self._sandboxes.sandbox(record.sandbox_id).renew(max(record.expires - time.time(), 0.001))
        container = self._container(record)
        container.save()
        self._enter(container)

    def get(self, name: str) -> Container | None:
        """By its id, its name or the start of its id, in Docker's order."""
        found = self._by_sandbox.get(sandbox_id_in(name) or "") or self._by_name.get(name.removeprefix("/"))
        if not found and _HEX.fullmatch(name):
            fitting = (it for it in self._by_sandbox.values() if it.id.startswith(name))
            if (found := next(fitting, None)) and next(fitting, None):
                raise _ambiguous(name)
        return found if found and self._lives(found) else None

    def find(self, name: str) -> Container:
        if container := self.get(name):
            return container
        raise NotFound(f"No such container: {name}{self.why_gone(name)}")

    def why_gone(self, name: str) -> str:
        return self._failures.get(name.removeprefix("/")) or self._failures.get(name[:_SHORT_ID], "")

    async def locate(self, sandboxes: Sandboxes, name: str) -> OtherHost | None:
        """The other host of the fleet that has this container."""
        if sandboxes.here is sandboxes or self.get(name):
            return None
        sandbox_id = sandbox_id_in(name) or await named_elsewhere(sandboxes, name.removeprefix("/"))
        if not sandbox_id and _HEX.fullmatch(name):
            sandbox_id, *more = await with_prefix_elsewhere(sandboxes, name) or [""]
            if more:
                raise _ambiguous(name)
        return await sandboxes.owner(sandbox_id) if sandbox_id else None

    def _require_free(self, name: str) -> None:
        if (holder := self._by_name.get(name)) and self._lives(holder):
            raise name_in_use(name, holder.id)

    def _container(self, record: Record) -> Container:
        path, log = own_folder(self._records) / record.sandbox_id, Log(self._logs / record.sandbox_id)
        return Container(record, path, log, self._sandboxes, self._work, self._forget)

    def _enter(self, container: Container) -> None:
        self._by_sandbox[container.box.id] = self._by_name[container.record.name] = container
        self._failures.pop(container.record.name, None)

    def _forget(self, container: Container) -> None:
        del self._by_sandbox[container.box.id]
        if self._by_name.get(container.record.name) is container:
            del self._by_name[container.record.name]
        if container.failure:
            self._note_failure(container, container.failure)

    def _note_failure(self, container: Container, failure: SandboxdError) -> None:
        for key in (container.record.name, container.id[:_SHORT_ID]):
            self._failures[key] = f" ({failure})"
        while len(self._failures) > _FAILURES_KEPT:
            self._failures.popitem(last=False)

    def _lives(self, container: Container) -> bool:
        """Nothing waits on the sandbox of a container that does not run, so its end is noticed here."""
        try:
            _ = container.box.info
        except SandboxdError as error:
            if isinstance(error, SandboxCrashed) and time.time() < container.record.expires:
                return True
            self._note_failure(container, failure := container.explain(error))
            self._work.start(container.remove(failure))
            return False
        return True

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for container in self._by_sandbox.values():
                self._lives(container)

    async def _recover(self) -> None:
        for name in fnmatch.filter(names_in(self._records), "sb-*"):
            try:
                fields = msgspec.json.decode((self._records / name).read_bytes(), type=dict)
                if fields.get("version") != VERSION:
                    raise ValueError("it is of another version of sandboxd")
                container = self._container(msgspec.convert(fields, Record))
            except (OSError, ValueError, msgspec.DecodeError) as error:
                message = f"the record of container {container_id(name)[:_SHORT_ID]} cannot be read: {error}"
                journal.log("error", "unreadable", message, sandbox_id=name)
                continue
            self._enter(container)
            if self._lives(container):
                await container.recover()
        for name in set(names_in(self._logs)) - set(names_in(self._records)):
            remove_tree(self._logs / name)


CONTAINERS = web.AppKey("containers", Containers)


def container_of(request: web.Request) -> Container:
    return request.app[CONTAINERS].find(request.match_info["container"])


async def at_container(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    return await request.app[CONTAINERS].locate(sandboxes, request.match_info["container"])


def _ambiguous(prefix: str) -> InvalidRequest:
    return InvalidRequest(f"multiple IDs found with provided prefix: {prefix}", "give more of the id")
