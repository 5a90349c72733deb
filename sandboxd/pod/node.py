"""What the pod puts on its Kubernetes node, so that sandboxes outlive the pod: the holder, and its files."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandboxd.config import Config
from sandboxd.engine.records import drain_mark, leases_on_record
from sandboxd.errors import HostError
from sandboxd.host import journal
from sandboxd.host.files import remove_tree, sync_tree
from sandboxd.host.install.shipped import run
from sandboxd.pod.share import Share

UNIT = "sandboxd-pod-holder.service"
SOCKET = Config.runtime_dir / "holder.sock"
FILES = Config.store / "pod"
_LIB = Path("/usr/lib/sandboxd")
_GUEST = Path("/usr/share/sandboxd")
# The rest of the packaged unit's keys name paths on the node, or depend on sandboxd.service.
_UNIT_KEYS = ("Slice", "Delegate", "KillMode", "MemorySwapMax", "OOM", "TasksMax", "Limit")
# These paths are over half of the image, and of no use to the holder or the programs that it starts.
# The bundled wheels must stay: the converter of layers decompresses with them.
NOT_COPIED = (
    *("usr/share/sandboxd", "usr/share/doc", "usr/lib/python3", "usr/lib/llvm-*", "etc/sandboxd/*"),
    "usr/lib/python3.*/dist-packages",
    *(f"usr/lib/x86_64-linux-gnu/{name}*" for name in ("libLLVM", "libclang", "libicu", "libz3", "lapack")),
)


@dataclass(frozen=True)
class Node:
    """`store` and `runtime_dir` are the node's own paths for what the pod has at the default ones."""

    name: str
    store: str
    runtime_dir: str


def on_node(*argv: str) -> str:
    fix = "the pod must be privileged, with hostPID, on a node that runs systemd"
    return run("nsenter", "--target=1", "--mount", "--", *argv, fix=fix)


def published(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A folder on the node, which `fill` makes whole or not at all. Older folders of its kind are deleted."""
    folder = FILES / f"{kind}-{key}"
    if not folder.exists():
        remove_tree(partial := FILES / f"{kind}-partial")
        # The image has set-user-id programs, which are not for the node's users.
        FILES.mkdir(mode=0o700, exist_ok=True)
        partial.mkdir()
        fill(partial)
        sync_tree(partial)
        partial.rename(folder)
    for other in set(FILES.glob(f"{kind}-*")) - {folder}:
        remove_tree(other)
    return folder


def guest_files() -> Path:
    """Copy the guest's files to the node, where the holder can read them and a new pod finds them."""

    def fill(folder: Path) -> None:
        journal.log("info", "pod", "copying the guest's files to the node")
        run("cp", "--recursive", _GUEST / "kernel", _GUEST / "rootfs", folder)

    return published("guest", (_GUEST / "id").read_text(), fill)


def _copy_root(root: Path) -> None:
    journal.log("info", "pod", "copying the holder's programs to the node")
    pack = 'tar --create --one-file-system --anchored --directory / "${@:2}"'
    unpack = 'tar --extract --directory "$1"'
    parts = (*(f"--exclude={part}" for part in NOT_COPIED), "bin", "etc", "lib", "lib64", "sbin", "usr")
    run("bash", "-o", "pipefail", "-c", f"{pack} | {unpack}", "copy", root, *parts)


def _unit(name: str) -> dict[str, str]:
    lines = on_node("systemctl", "show", "--property=ActiveState,Description", name).splitlines()
    return {key: value for key, _, value in (line.partition("=") for line in lines)}


def ensure_holder(node: Node, share: Share) -> None:
    """Start the holder. A holder from another image is replaced only while it has no lease."""
    if _unit("sandboxd-holder.service")["ActiveState"] == "active":
        raise HostError(
            "the node runs sandboxd from a package too", "run `systemctl disable --now sandboxd` there"
        )
    image, unit = (_LIB / "id").read_text(), _unit(UNIT)
    description = f"Holder of sandboxd's microVMs, from image {image}"
    limits = [f"AllowedCPUs={share.cpus}", f"MemoryMax={share.memory}"]
    leased = leases_on_record(Config.runtime_dir)
    if unit["ActiveState"] == "active" and (leased or unit["Description"] == description):
        on_node("systemctl", "set-property", "--runtime", UNIT, *limits)
        journal.log("info", "pod", "the node's holder is running, and is kept")
    else:
        draining = (mark := drain_mark(Config.runtime_dir)).exists()
        stop_holder()
        if draining:  # a new image is no reason to admit again
            mark.parent.mkdir(mode=0o700, exist_ok=True)
            mark.touch()
        _start_holder(node, published("root", image, _copy_root), description, limits)


def _start_holder(node: Node, copy: Path, description: str, limits: list[str]) -> None:
    packaged = (Path("/usr/lib/systemd/system/sandboxd-holder.service")).read_text().splitlines()
    properties = [line for line in packaged if line.startswith(_UNIT_KEYS)] + limits
    root = f"{node.store}/{copy.relative_to(Config.store)}"
    busybox = f"{root}/usr/bin/busybox"
    enter_root = (f"{root}{_LIB}/enter-root", root, node.store, node.runtime_dir)
    on_node(
        *("systemd-run", "--quiet", "--collect", f"--unit={UNIT}", f"--description={description}"),
        *("--service-type=exec", *(f"--property={line}" for line in properties), "--"),
        *(busybox, "unshare", "-m", busybox, "sh", *enter_root, str(_LIB / "sandboxd-holder"), str(SOCKET)),
    )
    journal.log("info", "pod", f"started {UNIT} on the node, with {' and '.join(limits)}")


def stop_holder() -> None:
    if _unit(UNIT)["ActiveState"] not in ("inactive", "failed"):
        on_node("systemctl", "stop", UNIT)


def clean(node: Node) -> None:
    """End every sandbox, and delete all that the pod has put on the node."""
    stop_holder()
    # A daemon from a package has the slice and the firewall's table too.
    if _unit("sandboxd-holder.service")["ActiveState"] != "active":
        on_node("systemctl", "stop", "sandboxd.slice")
        with suppress(HostError):  # the table exists only if a sandbox had network
            run("nft", "delete", "table", "inet", "sandboxd")
    for inside, outside in ((Config.store, node.store), (Config.runtime_dir, node.runtime_dir)):
        if os.listdir(inside):
            run("find", inside, "-xdev", "-mindepth", "1", "-delete")
        with suppress(HostError):  # a mount point stays
            on_node("rmdir", outside)
    with suppress(HostError):  # a folder that holds anything else stays
        on_node("rmdir", os.path.dirname(node.store))
