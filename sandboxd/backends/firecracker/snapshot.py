"""Boot a guest, and save it as the snapshot that clones start from."""

import os
import shutil
import stat
from functools import cache
from pathlib import Path

from sandboxd.backends.firecracker.api import Vmm, request
from sandboxd.backends.firecracker.guest_kernel import GuestKernel
from sandboxd.config import Config
from sandboxd.errors import TemplateError
from sandboxd.host.jail import MEMORY, SCRATCH_DISK, VM_STATE, Jail, layer_drive
from sandboxd.host.tap import TAP_NAME
from sandboxd.model.template import Recipe
from sandboxd.model.units import MIB

# reboot=k and panic=-1 make the VMM exit when the guest goes down. The rest skips slow probing.
BOOT_ARGS = (
    "console=ttyS0 quiet reboot=k panic=-1 pci=off cryptomgr.notests"
    " i8042.noaux i8042.nomux i8042.nokbd i8042.dumbkbd swiotlb=noforce"
    # Each of these would wake an idle guest.
    " nowatchdog sysctl.vm.compaction_proactiveness=0"
    # A huge page takes 2 MiB of the host's memory for one touched byte. A program can still ask for them.
    " transparent_hugepage=madvise"
    # The agent learns from this that a command thrashes. Firecracker's kernels have it off.
    " psi=1"
)
_GUEST_MAC = "06:00:00:00:00:02"
_GUEST_CID = 3


def add_boot_files(jail: Jail, kernel: GuestKernel, agent: Path) -> None:
    shutil.copyfile(kernel.vmlinux, jail.root / "vmlinux")
    (jail.root / "initramfs").write_bytes(kernel.initramfs(agent))
    for name in ("vmlinux", "initramfs"):
        (jail.root / name).chmod(0o444)


def rate_limits(config: Config) -> tuple[object, object]:
    """For a disk, and for one direction of the network."""

    def bucket(each_second: int) -> dict[str, int]:
        return {"size": each_second, "refill_time": 1000}

    limits = config.limits
    disk = {"bandwidth": bucket(limits.disk_bandwidth), "ops": bucket(limits.disk_iops)}
    return disk, {"bandwidth": bucket(limits.network_bandwidth)}


async def boot(vmm: Vmm, recipe: Recipe, config: Config, layers: int) -> None:
    disk_limit, network_limit = rate_limits(config)
    await vmm.put("/machine-config", {"vcpu_count": recipe.vcpus, "mem_size_mib": recipe.memory // MIB})
    boot_args = f"{BOOT_ARGS} {config.firecracker.extra_boot_args}".strip()
    await vmm.put(
        "/boot-source", {"kernel_image_path": "vmlinux", "initrd_path": "initramfs", "boot_args": boot_args}
    )
    for name, path in (("scratch", SCRATCH_DISK), *((layer_drive(i), layer_drive(i)) for i in range(layers))):
        read_only = path != SCRATCH_DISK
        drive = {"drive_id": name, "path_on_host": path, "is_root_device": False, "is_read_only": read_only}
        await vmm.put(f"/drives/{name}", {**drive, "rate_limiter": disk_limit})
    interface = {"iface_id": "eth0", "host_dev_name": TAP_NAME, "guest_mac": _GUEST_MAC}
    await vmm.put(
        "/network-interfaces/eth0",
        {**interface, "rx_rate_limiter": network_limit, "tx_rate_limiter": network_limit},
    )
    await vmm.put("/vsock", {"guest_cid": _GUEST_CID, "uds_path": Jail.VSOCK})
    # A balloon cannot be added to a snapshot later.
    await vmm.put("/balloon", {"amount_mib": 0, "deflate_on_oom": True})
    await vmm.put("/actions", {"action_type": "InstanceStart"})


async def pause(vmm: Vmm) -> None:
    await vmm.patch("/vm", {"state": "Paused"})


async def save(vmm: Vmm) -> None:
    await pause(vmm)
    await vmm.put(
        "/snapshot/create", {"snapshot_type": "Full", "snapshot_path": VM_STATE, "mem_file_path": MEMORY}
    )


@cache
def load_request(*, track_dirty_pages: bool) -> str:
    body = {
        "snapshot_path": VM_STATE,
        "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
        # The one name for it that every supported version knows.
        "enable_diff_snapshots": track_dirty_pages,
        "resume_vm": True,
    }
    return request("PUT", "/snapshot/load", body)


def collect(jail: Jail, image: Path) -> None:
    """Take the snapshot out of the jail of a VMM that is dead, so that the disk is as it was at the pause."""
    for name in (VM_STATE, MEMORY, SCRATCH_DISK):
        (jail.root / name).replace(image / name)
        if not stat.S_ISREG((image / name).lstat().st_mode):
            raise TemplateError(f"the VMM left {name} as something other than a file")
        os.chown(image / name, 0, 0)
        (image / name).chmod(0o444)
