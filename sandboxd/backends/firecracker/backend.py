"""The Firecracker backend."""

import asyncio
import os
import re
import socket
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path

from sandboxd.backends.base import Build, Capabilities, Image, Machine, Root, Site, Stages
from sandboxd.backends.firecracker import capture, disks, snapshot
from sandboxd.backends.firecracker.api import Vmm, check
from sandboxd.backends.firecracker.guest_kernel import GuestKernel
from sandboxd.backends.firecracker.own_copy import OwnCopy
from sandboxd.background import to_its_end
from sandboxd.errors import HostError, SandboxLost
from sandboxd.guestlink import GuestLink, dial_vsock, read_changes
from sandboxd.host.facts import cpu_facts
from sandboxd.host.files import file_digest, file_identity, names_in
from sandboxd.host.install.versions import firecracker_version, guest_kernel_version, known_fault, numbers
from sandboxd.host.jail import (
    BINARY,
    MEMORY,
    SCRATCH_DISK,
    SHARED_BINARY,
    VM_STATE,
    Jail,
    vcpu_threads,
)
from sandboxd.host.launcher.client import Process
from sandboxd.host.locks import exclusive
from sandboxd.host.programs import find_program, run_program
from sandboxd.host.restorer.client import Restorer
from sandboxd.host.slots import Slot
from sandboxd.model.units import MIB

#: Raise it when an image's files or devices change.
_IMAGE_FORMAT = 3
# What the guest's kernel prints when it is told to go down. A bare reset or panic proves nothing.
_SELF_INFLICTED = re.compile(
    r"reboot: (Restarting system|Power down|System halted)|sysrq triggered crash|sysrq: Resetting"
    r"|Attempted to kill init|System is deadlocked on memory|panic_on_oom is enabled"
)
# The CPU flags that running code may have come to rely on. The rest change with microcode and kernels.
_INSTRUCTIONS = re.compile(
    r"(ss?se|avx|amx|bmi|sha|xsave|v?aes|v?pclmul|fma|f16c|adx|rdrand|rdseed|rtm|pku)\w*"
)
# Firecracker sizes its descriptor table to this limit.
_VMM_DESCRIPTORS = 256
# The rest of a larger guest is read on demand, by a VMM that is confined to the same node.
_READ_AHEAD_MIB = 1024


class FirecrackerBackend:
    name = "firecracker"

    def __init__(self, site: Site) -> None:
        self._site = site
        config = site.config
        _check_host(config.store)
        fix = "install Firecracker's release, or set its path under [firecracker]"
        programs = site.roster.own(config.store / "bin")
        self._firecracker = OwnCopy(find_program(config.firecracker.binary, fix), programs)
        self._stand_in = OwnCopy(site.require_agent(), programs / "stand-in")
        self._jailer = find_program(config.firecracker.jailer, fix)
        self._jails = site.jails / BINARY
        self._kernel = GuestKernel.find(config.kernel)
        self._memory_files: dict[Path, dict[int, asyncio.Task[Path]]] = {}
        self.restorers = {node: Restorer(site.slots, node) for node in site.slots.nodes}
        self._launched: dict[str, tuple[Jail, Restorer]] = {}
        self.version = firecracker_version(self._firecracker.path(), config.firecracker.binary)
        if fault := known_fault(self.version, guest_kernel_version(config.kernel)):
            raise fault
        unenforced = (
            ()
            if site.launcher.cgroup
            else ("host cgroup limits and NUMA memory binding: not run by systemd",)
        )
        self.capabilities = Capabilities(snapshots=True, taps=True, users=True, unenforced=unenforced)

    async def fingerprint(self) -> str:
        config, cpu = self._site.config, cpu_facts()
        return repr((
            _IMAGE_FORMAT,
            self.version,
            [cpu.get(key) for key in ("vendor_id", "cpu family", "model", "stepping", "microcode", "flags")],
            os.uname().release,
            [file_identity(path) for path in (self._kernel.vmlinux, *self._kernel.modules)],
            file_digest(config.agent),
            snapshot.BOOT_ARGS,
            snapshot.rate_limits(config),
            config.firecracker.extra_boot_args,
        ))  # fmt: skip

    async def build(self, build: Build) -> int:
        config, launcher = self._site.config, self._site.launcher
        folder, jail = build.image.path, self._jail(build.sandbox_id)
        await disks.make_scratch_disk(launcher, folder / SCRATCH_DISK, build.image.recipe.disk)
        drives = disks.read_only_drives(build.image)
        shared = {**drives, SHARED_BINARY: self._firecracker.path()}
        await to_its_end(jail.populate, shared, folder / SCRATCH_DISK, build.slot.uid)
        await to_its_end(snapshot.add_boot_files, jail, self._kernel, config.agent)
        process = await self._spawn(build.sandbox_id, build.slot, self._firecracker.path())
        await snapshot.boot(vmm := Vmm(jail, process), build.image.recipe, config, len(drives))
        link = self._link(jail, config.timeouts.boot)
        process.ended.add_done_callback(lambda end: link.close(SandboxLost(f"Firecracker {end.result()}")))
        try:
            await build.warm_up(link)
            await link.quiesce()
        finally:
            link.close()
        build.progress("taking the snapshot")
        await snapshot.save(vmm)
        await process.stop()
        await to_its_end(snapshot.collect, jail, folder)
        for name in (MEMORY, SCRATCH_DISK):
            await run_program(launcher, "util-linux", "fallocate", "--dig-holes", folder / name)
        return 512 * (folder / MEMORY).stat().st_blocks

    def starts_quickly(self, image: Image, node: int) -> bool:
        read_in = self._memory_files.get(image.path, {}).get(node)
        return not image.captured and bool(read_in and read_in.done() and not _has_failed(read_in))

    async def launch(self, image: Image, slot: Slot, sandbox_id: str, stages: Stages) -> Machine:
        binary = image.path / BINARY if image.captured else self._firecracker.path()
        shared: dict[str, str | Path] = {
            **disks.read_only_drives(image),
            VM_STATE: f"{image.path}/{VM_STATE}",
            MEMORY: await self._memory_file(image, slot.node),
            SHARED_BINARY: binary,
        }
        jail, restorer = self._launched[sandbox_id] = self._jail(sandbox_id), self.restorers[slot.node]
        await restorer.call_to_its_end(
            "populate", jail.folder, shared, f"{image.path}/{SCRATCH_DISK}", slot.uid
        )
        process = await self._spawn(sandbox_id, slot, binary)
        load = snapshot.load_request(track_dirty_pages=self._site.config.host.track_dirty_pages)
        if not (loaded := await restorer.call("load", jail.folder, process.pid, load)):
            raise SandboxLost(f"Firecracker {await process.stop()}")
        listening, answer, threads = loaded
        check(answer, "the snapshot")
        stages.lap("spawn", listening)
        stages.lap("load")
        return Machine(process, self._link(jail, self._site.config.timeouts.guest), tuple(threads))

    async def insert_layers(self, machine: Machine, root: Root) -> None:
        jail = self._jail(machine.process.name)
        vmm = Vmm(jail, machine.process)
        for name, layer in disks.layer_drives(root).items():
            os.unlink(jail.root / name)
            os.link(layer, jail.root / name)
            await vmm.patch(f"/drives/{name}", {"drive_id": name, "path_on_host": name})

    def attach(self, process: Process) -> Machine:
        link = self._link(self._jail(process.name), self._site.config.timeouts.guest)
        return Machine(process, link, vcpu_threads(process.pid))

    def changes(self, machine: Machine) -> AsyncGenerator[bytes, None]:
        return read_changes(machine.link)

    async def clean(self, sandbox_id: str) -> None:
        if launched := self._launched.pop(sandbox_id, None):
            jail, restorer = launched
            with suppress(OSError):  # it may have died
                await restorer.call("remove", jail.folder)
                return
        await asyncio.to_thread(self._jail(sandbox_id).remove)

    def close(self) -> None:
        for restorer in self.restorers.values():
            restorer.close()

    def leftovers(self) -> list[str]:
        return names_in(self._jails)

    def forget(self, image: Path) -> None:
        self._memory_files.pop(image, None)

    def crashed_itself(self, console: str) -> bool:
        return bool(_SELF_INFLICTED.search(console))

    def capture(self, machine: Machine, slot: Slot, folder: Path) -> capture.Capture:
        return capture.Capture(self._jail(machine.process.name), machine.process, slot, folder)

    async def saved_by(self, folder: Path) -> str:
        return await asyncio.to_thread(firecracker_version, folder / BINARY, str(folder / BINARY))

    def lend_vmm(self, folder: Path) -> None:
        os.link(self._firecracker.path(), folder / BINARY)

    def link_layers(self, machine: Machine, folder: Path) -> None:
        capture.link_layers(self._jail(machine.process.name), folder)

    async def thaw(self, process: Process) -> None:
        await self._steer(process, "/vm", {"state": "Resumed"})
        await self.balloon(process, 0)
        # A capture that an earlier daemon began has ended by now, with nobody to collect it.
        await to_its_end(capture.discard_leftovers, self._jail(process.name))

    async def balloon(self, process: Process, size: int) -> None:
        await self._steer(process, "/balloon", {"amount_mib": size // MIB})

    def traits(self) -> dict[str, str]:
        cpu = cpu_facts()
        model = f"{cpu.get('vendor_id')} family {cpu.get('cpu family')} model {cpu.get('model')}"
        features = " ".join(filter(_INSTRUCTIONS.fullmatch, cpu.get("flags", "").split()))
        kernel = ".".join(map(str, numbers(os.uname().release)[:2]))
        return {"backend": self.name, "CPU": model, "CPU features": features, "host kernel": kernel}

    async def _steer(self, process: Process, path: str, body: dict[str, object]) -> None:
        try:
            async with asyncio.timeout(self._site.config.timeouts.boot):
                await Vmm(self._jail(process.name), process).patch(path, body)
        except TimeoutError:
            raise SandboxLost("Firecracker does not answer") from None

    def _jail(self, sandbox_id: str) -> Jail:
        return Jail(f"{self._jails}/{sandbox_id}")

    def _link(self, jail: Jail, patience: float) -> GuestLink:
        async def dial() -> socket.socket:
            with jail.socket(Jail.VSOCK) as path:
                return await dial_vsock(path)()

        return GuestLink(dial, patience=patience)

    async def _spawn(self, sandbox_id: str, slot: Slot, binary: Path) -> Process:
        program = self._stand_in.path() if self._site.config.firecracker.share_binary else binary
        # The launcher has entered the cgroup and the namespace already; the jailer's own flags for them
        # would write outside our delegation, and need a mount for each namespace.
        argv = [
            self._jailer,
            *("--id", sandbox_id, "--exec-file", str(program)),
            *("--uid", str(slot.uid), "--gid", str(slot.uid)),
            *("--chroot-base-dir", str(self._site.jails)),
            *("--resource-limit", f"no-file={_VMM_DESCRIPTORS}"),
            *("--", "--api-sock", Jail.API_SOCKET),
        ]
        return await self._site.launcher.spawn(
            sandbox_id,
            argv,
            cgroup=slot.cgroup.path if slot.cgroup else None,
            namespace=slot.namespace,
            cpus=slot.limits.cpus if slot.limits else frozenset(),
        )

    async def _memory_file(self, image: Image, node: int) -> Path:
        tasks = self._memory_files.setdefault(image.path, {})
        task = tasks.get(node)
        # A damaged template is built again whole. A saved sandbox is not, so its copy is checked each time.
        if task is None or (task.done() and (image.captured or _has_failed(task))):
            task = tasks[node] = asyncio.create_task(self._read_in(image, node))
        return task.result() if task.done() else await asyncio.shield(task)

    async def _read_in(self, image: Image, node: int) -> Path:
        """Give the node a file of its own: the page cache is per file, and cpuset.mems moves none of it."""

        async def run(name: str, *arguments: str) -> None:
            ending = await self._site.slots.run_on_node(
                node, [find_program(name, "install coreutils"), *arguments]
            )
            if ending.code:
                raise HostError(
                    f"cannot prepare the memory of {image.template!r} on node {node}: {name} {ending}"
                )

        source, path = image.path / MEMORY, image.path / f"{MEMORY}.node{node}"
        async with exclusive(image.path):  # every worker wants the same copy
            if not _is_copy(path, source):
                partial = path.with_name(f"{path.name}.partial")
                how = ("--force", "--reflink=auto", "--sparse=auto", "--preserve=timestamps")
                await run("cp", *how, str(source), str(partial))
                await run("sync", str(partial))
                partial.chmod(0o444)
                partial.replace(path)
        if not image.captured:  # a capture's few clones touch little of it
            await run("dd", f"if={path}", "of=/dev/null", "bs=1M", f"count={_READ_AHEAD_MIB}", "status=none")
        return path


def _has_failed(task: asyncio.Task[Path]) -> bool:
    return task.cancelled() or bool(task.exception())


def _check_host(store: Path) -> None:
    fallback = 'or set backend = "bubblewrap", which shares the host\'s kernel'
    if os.geteuid():
        raise HostError("Firecracker's jailer needs root", f"run sandboxd as root, {fallback}")
    if not os.path.exists("/dev/kvm") or not {"vmx", "svm"} & set(cpu_facts().get("flags", "").split()):
        raise HostError(
            "this host has no usable KVM", f"use a metal host with the kvm module loaded, {fallback}"
        )
    if os.statvfs(store).f_flag & (os.ST_NODEV | os.ST_NOEXEC):
        raise HostError(
            f"{store} is mounted nodev or noexec, where no jail works", "remount it, or move `store`"
        )


def _is_copy(path: Path, source: Path) -> bool:
    with suppress(FileNotFoundError):
        ours, theirs = path.stat(), source.stat()
        return (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns)
    return False
