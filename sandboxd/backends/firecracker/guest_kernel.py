"""The guest's kernel, and the initramfs that holds its agent."""

import stat
from dataclasses import dataclass
from pathlib import Path

from sandboxd.errors import HostError


@dataclass(frozen=True)
class GuestKernel:
    vmlinux: Path
    modules: tuple[Path, ...]

    @classmethod
    def find(cls, path: Path) -> "GuestKernel":
        vmlinux = path / "vmlinux" if path.is_dir() else path
        try:
            with vmlinux.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise HostError(
                f"cannot read the guest kernel {vmlinux}: {error.strerror}",
                "install the sandboxd-guest package, or set `kernel`",
            ) from None
        if magic != b"\x7fELF":
            raise HostError(f"the guest kernel {vmlinux} is not an ELF file", "give an uncompressed vmlinux")
        return cls(vmlinux, tuple(sorted(path.glob("modules/*.ko"))))

    def initramfs(self, agent: Path) -> bytes:
        entries = [
            _cpio_entry("dev", stat.S_IFDIR | 0o755),
            _cpio_entry("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)),
            _cpio_entry("init", stat.S_IFREG | 0o755, agent.read_bytes()),
            _cpio_entry("modules", stat.S_IFDIR | 0o755),
            *(_cpio_entry(f"modules/{m.name}", stat.S_IFREG | 0o644, m.read_bytes()) for m in self.modules),
            _cpio_entry("TRAILER!!!", 0),
        ]
        return b"".join(entries)


def _cpio_entry(name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """The "newc" form: inode, mode, uid, gid, links, time, size, two device pairs, name size, checksum."""
    path = name.encode() + b"\0"
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(path), 0)
    head = b"070701" + b"".join(b"%08X" % field for field in fields) + path
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)
