"""What a microVM boots from: the kernel, its modules, the python template's root files, and the agent."""

import lzma
import shutil
import struct
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cache import cached, digest, locked
from .debian import recipe_inputs, run_recipe
from .errors import ToolError
from .paths import BUILD, CHECKOUT
from .programs import run

# Those that the kernel has built in are left out, and whatever the rest depend on is added.
MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "vmw_vsock_virtio_transport",
    "virtio_net",
    "virtio_balloon",
    "crc32c_generic",
    "ext4",
    "erofs",
    "overlay",
)


def payload(bzimage: bytes) -> bytes:
    """The compressed ELF inside a bzImage (Documentation/arch/x86/boot.rst), less its four size bytes."""
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    start = (bzimage[0x1F1] + 1) * 512 + offset
    return bzimage[start : start + length - 4]


def dependencies(module: bytes) -> list[str]:
    field = module.partition(b"\0depends=")[2].partition(b"\0")[0]
    return [name for name in field.decode().replace("-", "_").split(",") if name]


def load_order(wanted: Iterable[str], depends_on: Callable[[str], list[str]]) -> list[str]:
    order: list[str] = []
    for name in wanted:
        order += [*load_order(depends_on(name), depends_on), name]
    return list(dict.fromkeys(order))


def _module_name(path: str | Path) -> str:
    return Path(path).name.partition(".")[0].replace("-", "_")


def _copy_modules(package: Path, out: Path) -> None:
    files = {_module_name(file): file for file in package.rglob("*.ko.xz")}
    built_in = {_module_name(line) for line in next(package.rglob("modules.builtin")).read_text().split()}

    def read(name: str) -> bytes:
        if name not in files:
            raise ToolError(f"Debian's guest kernel has no module {name}; update MODULES in {__file__}")
        return lzma.decompress(files[name].read_bytes())

    out.mkdir()
    wanted = [name for name in MODULES if name not in built_in]
    for number, name in enumerate(load_order(wanted, lambda name: dependencies(read(name))), 1):
        (out / f"{number:02}-{name}.ko").write_bytes(read(name))


def _build_kernel(out: Path) -> None:
    run_recipe("guest-kernel", out, doing="fetch the guest kernel")
    package, compressed = out / "package", out / "vmlinux.zst"
    compressed.write_bytes(payload(next(package.glob("boot/vmlinuz-*")).read_bytes()))
    run("zstd", "--decompress", "--quiet", "--rm", compressed, doing="decompress the guest kernel")
    _copy_modules(package, out / "modules")
    shutil.copy(next(package.glob("boot/config-*")), out / "config")
    shutil.copy(next(package.glob("usr/share/doc/*/copyright")), out / "copyright")
    shutil.rmtree(package)


def kernel() -> Path:
    key = digest(*recipe_inputs("guest-kernel"), *MODULES)
    return cached("guest-kernel", key, "the guest kernel", _build_kernel)


def rootfs() -> Path:
    def build(out: Path) -> None:
        run_recipe("guest-rootfs", out, doing="build the python template's root files")

    key = digest(*recipe_inputs("guest-rootfs"))
    return cached("guest-rootfs", key, "the python template's root files", build)


def assets() -> dict[str, Path]:
    """Builds the kernel and the root files, and links them into build/guest/."""
    with ThreadPoolExecutor() as pool:
        builds = {"kernel": pool.submit(kernel), "rootfs": pool.submit(rootfs)}
    built = {name: build.result() for name, build in builds.items()}
    with locked(BUILD / "guest/.lock"):
        for name, target in built.items():
            link = BUILD / "guest" / name
            if link.resolve() != target.resolve():
                link.unlink(missing_ok=True)
                link.symlink_to(target)
    return built


def agent() -> Path:
    run("make", "-C", CHECKOUT / "guest", f"OUT={BUILD}", doing="build the guest agent")
    return BUILD / "sandboxd-agent"
