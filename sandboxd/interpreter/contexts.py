"""A context is one Jupyter kernel, which runs one cell at a time."""

import asyncio
import queue
import shlex
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager

Message = tuple[str, dict[str, Any]]

_START_PATIENCE = 600.0
# A cell that ignores its interrupt for this long loses its kernel, or it would block every later cell.
_INTERRUPT_PATIENCE = 10.0
_PYTHON_OPTIONS = ("--HistoryManager.enabled=False", "--InteractiveShell.colors=nocolor")
_LOAD_EXTENSION = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
get_ipython().extension_manager.load_extension("sandboxd_kernel")
sys.path.pop()
del sys
"""
_EXTENSION = "__import__('sandboxd_kernel')"
_DIED = {
    "ename": "KernelDied",
    "evalue": "the kernel exited or ran out of memory, and the context has lost its variables",
    "traceback": [],
}


def kernel_for(language: str) -> str:
    specs = KernelSpecManager().get_all_specs()
    kernels: dict[str, str] = {it["spec"]["language"].lower(): name for name, it in specs.items()}
    if language not in kernels:
        raise LookupError(
            f"there is no kernel for {language!r}; this template has {', '.join(sorted(kernels))}"
        )
    return kernels[language]


class Context:
    def __init__(self, manager: Any, language: str, cwd: str) -> None:
        self.language, self.cwd = language, cwd
        self._manager, self._client = manager, manager.client()
        self._turn = asyncio.Lock()
        #: The sandbox's variables that the kernel has. None until its first cell.
        self._variables: Mapping[str, str] | None = None
        self._closed = False

    @classmethod
    async def start(cls, kernel: str, language: str, cwd: str) -> Self:
        # Not on TCP, whose ports are the cells' to use.
        folder = tempfile.mkdtemp(prefix=".kernel-", dir="/dev/shm")
        manager = AsyncKernelManager(
            kernel_name=kernel,
            transport="ipc",
            ip=f"{folder}/socket",
            connection_file=f"{folder}/kernel.json",
        )
        await manager.start_kernel(
            cwd=cwd, extra_arguments=[*_PYTHON_OPTIONS] if language == "python" else []
        )
        context = cls(manager, language, cwd)
        await context._connect()
        return context

    async def warm_up(self) -> None:
        await self._silently(f"{_EXTENSION}.warm_up()")

    async def run(
        self,
        code: str,
        for_good: Mapping[str, str],
        for_cell: Mapping[str, str],
        tell: Callable[[str, dict[str, Any]], Awaitable[None]],
        hung_up: asyncio.Future[None],
    ) -> None:
        """`tell` gets the cell's messages, and `hung_up` interrupts it."""

        async def follow() -> None:
            cell = self._client.execute(code, allow_stdin=False, stop_on_error=False)
            async for message in self._messages(cell):
                await tell(*message)

        async with self._turn:
            if not await self._manager.is_alive():
                await self._replace_kernel()
            if self._variables is None and self.language == "python":
                await self._silently(f"{_EXTENSION}.reseed()")
            if for_cell or for_good != self._variables:
                await self._set_variables({**for_good, **for_cell}, {})
                self._variables = for_good
            if not hung_up.done():
                following = asyncio.create_task(follow())
                await asyncio.wait([following, hung_up], return_when=asyncio.FIRST_COMPLETED)
                if following.cancel() or following.exception():
                    await self._interrupt()
            if for_cell and await self._manager.is_alive():
                await self._set_variables({it: for_good[it] for it in for_cell if it in for_good}, for_cell)

    async def restart(self) -> None:
        await self._manager.signal_kernel(9)  # a cell may have the turn
        async with self._turn:
            await self._replace_kernel()

    async def close(self) -> None:
        self._closed = True
        await self._manager.shutdown_kernel(now=True)
        async with self._turn:
            self._client.stop_channels()

    async def _connect(self) -> None:
        self._client.start_channels(hb=False)
        await self._client.wait_for_ready(_START_PATIENCE)
        if self.language == "python":
            await self._silently(_LOAD_EXTENSION)

    async def _replace_kernel(self) -> None:
        if self._closed:
            raise RuntimeError("the context has been removed")
        self._client.stop_channels()
        await self._manager.restart_kernel(now=True)
        self._client, self._variables = self._manager.client(), None
        await self._connect()

    async def _interrupt(self) -> None:
        try:
            async with asyncio.timeout(_INTERRUPT_PATIENCE):
                # The kernel ignores an interrupt that comes before the cell has begun.
                idle = asyncio.create_task(self._silently(""))
                while not idle.done():
                    await self._manager.interrupt_kernel()
                    await asyncio.wait([idle], timeout=1)
        except TimeoutError:
            idle.cancel()
            await self._replace_kernel()

    async def _set_variables(self, values: Mapping[str, str], ending: Mapping[str, str]) -> None:
        """Unsets those of `ending`, and then sets `values`."""
        if self.language == "python":
            await self._silently(f"{_EXTENSION}.set_variables({dict(values)!r}, {list(ending)!r})")
        elif self.language == "bash" and (values or ending):
            lines = [f"unset {shlex.quote(name)}" for name in ending]
            lines += [f"export {shlex.quote(f'{name}={value}')}" for name, value in values.items()]
            await self._silently("; ".join(lines))

    async def _silently(self, code: str) -> None:
        cell = self._client.execute(code, silent=True, store_history=False, stop_on_error=False)
        async for _ in self._messages(cell):
            pass

    async def _messages(self, cell: str) -> AsyncGenerator[Message, None]:
        while True:
            try:
                message = await self._client.get_iopub_msg(timeout=0.5)
            except queue.Empty:
                if await self._manager.is_alive():
                    continue
                yield "error", _DIED
                return
            if message["parent_header"].get("msg_id") == cell:
                if message["content"].get("execution_state") == "idle":
                    break
                yield message["msg_type"], message["content"]
        with suppress(queue.Empty):  # the replies tell nothing new, and would pile up
            while True:
                await self._client.get_shell_msg(timeout=0)
