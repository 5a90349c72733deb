"""The options of a create: those that we honour, and why the others are refused."""

import signal
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandboxd.api.docker.calls import unsupported
from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.model.text import Argument, Name, shortened
from sandboxd.model.units import MIB, format_size

T = TypeVar("T", bound=Struct)
Size = Annotated[int, Meta(ge=0, le=65535)]
Amount = Annotated[int, Meta(ge=-1, le=2**62)]
# More than Linux takes as arguments and variables together.
MOST_BYTES = 8 * MIB


class Binding(Struct, rename="pascal"):
    host_ip: str | None = ""
    host_port: str | None = ""


class HostConfig(Struct, kw_only=True, rename="pascal"):
    auto_remove: bool = False
    console_size: tuple[Size, Size] = (0, 0)
    memory: Amount = 0
    nano_cpus: Amount = 0
    cpu_period: Amount = 0
    cpu_quota: Amount = 0
    storage_opt: dict[str, str] = {}
    network_mode: str = "default"
    port_bindings: dict[str, list[Binding] | None] = {}
    publish_all_ports: bool = False
    # Root in a sandbox has all of this anyway.
    privileged: bool = False
    cap_add: list[str] = []


class Config(Struct, kw_only=True, rename="pascal"):
    image: Name = ""
    entrypoint: list[Argument] | Argument | None = None
    cmd: list[Argument] | Argument | None = None
    env: list[Argument] = []
    user: Argument = ""
    working_dir: Argument = ""
    labels: dict[str, str] = {}
    exposed_ports: dict[str, Any] = {}
    volumes: dict[Argument, Any] = {}
    tty: bool = False
    open_stdin: bool = False
    stdin_once: bool = False
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    stop_signal: str = ""
    stop_timeout: int | None = None
    network_disabled: bool = False


class ExecConfig(Struct, kw_only=True, rename="pascal"):
    cmd: list[Argument] | Argument = []
    env: list[Argument] = []
    user: Argument = ""
    working_dir: Argument = ""
    tty: bool = False
    console_size: tuple[Size, Size] = (0, 0)
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    privileged: bool = False


#: The client's own business, or true of every sandbox: it has an init, and no swap.
_NO_EFFECT = {
    *("ArgsEscaped", "OnBuild", "Shell", "ContainerIDFile", "Container", "Detach", "DetachKeys"),
    *("Init", "MemorySwap", "MemorySwappiness"),
}
#: A key of these asks for something even if its value is empty, as in `--tmpfs /run`.
_BY_KEY = ("Tmpfs", "Sysctls")
#: Wishes about sharing the host, which sandboxd decides by itself.
_HINTS = {
    "CpuShares": "all sandboxes have the same weight",
    "BlkioWeight": "all sandboxes have the same weight",
    "MemoryReservation": "memory is reserved by its limit",
    "OomScoreAdj": "a sandbox's memory is its own",
    "ShmSize": "/dev/shm holds half of the container's memory",
}
#: The values that ask for what a sandbox has.
_AS_IT_IS: dict[str, tuple[object, ...]] = {
    "IpcMode": ("private", "shareable"),
    "CgroupnsMode": ("private",),
    "Isolation": ("default",),
    "PidsLimit": (-1,),
    "Runtime": ("runc", "firecracker"),
    "RestartPolicy": ({"Name": "no"},),
    "Healthcheck": ({"Test": ["NONE"]},),
    "LogConfig": ({"Type": "json-file"}, {"Type": "local"}),
}
_UNCONFINED = ("seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined", "label=disable")
_COPY = "a sandbox shares no files with the host, so copy them with `docker cp`, or build them into the image"
_OWN_KERNEL = "a sandbox is a machine of its own, so leave it out"
_INSTEAD = {
    "Binds": ("bind mounts and named volumes", _COPY),
    "Mounts": ("mounts", _COPY),
    "VolumesFrom": ("volumes from another container", _COPY),
    "Devices": ("the host's devices", _OWN_KERNEL),
    "DeviceRequests": ("the host's GPUs", _OWN_KERNEL),
    "DeviceCgroupRules": ("the host's devices", _OWN_KERNEL),
    **dict.fromkeys(
        ("PidMode", "IpcMode", "UTSMode", "UsernsMode", "CgroupnsMode"), ("shared namespaces", _OWN_KERNEL)
    ),
    "CapDrop": ("dropping capabilities", "run as a user other than root"),
    "Tmpfs": ("tmpfs mounts", "use /dev/shm, or mount one from inside"),
    "Sysctls": ("kernel settings", "set them from inside"),
    "Ulimits": ("resource limits", "run `ulimit` in the command"),
    "ExtraHosts": ("extra host names", "add them to /etc/hosts from inside"),
    "Hostname": ("choosing the hostname", "run `hostname` inside"),
    "RestartPolicy": ("restart policies", "start it again when `docker wait` returns"),
    "NetworkingConfig": ("networks between containers", "use the default network, or `--network none`"),
}


def read_options(given: Mapping[str, Any], kind: type[T], warnings: list[str]) -> T:
    """Clients send every field that they know, so one that we lack passes only if it asks for nothing."""
    known = set(kind.__struct_encode_fields__)
    for name, raw in given.items():
        value = raw if name in _BY_KEY else _asked(raw)
        if name in known or name in _NO_EFFECT or not value:
            continue
        if name in _HINTS:
            warnings.append(f"{name} has no effect: {_HINTS[name]}")
        elif not (value in _AS_IT_IS.get(name, ()) or _lifts_confinement(name, value)):
            what, instead = _INSTEAD.get(name, ("this option", "leave it out"))
            raise unsupported(f"{what} ({shortened(name, 64)})", instead)
    options = checked({name: it for name, it in given.items() if name in known and it is not None}, kind)
    if len(msgspec.json.encode(options)) > MOST_BYTES:
        raise LimitExceeded(f"the options are over {format_size(MOST_BYTES)}", "send large data as a file")
    return options


def checked(fields: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"bad request: {shortened(str(error), 500)}") from None


def _asked(value: object, depth: int = 0) -> object:
    """Without the parts that are empty or zero."""
    if isinstance(value, dict) and depth < 4:
        return {key: part for key, it in value.items() if (part := _asked(it, depth + 1))}
    return value


def _lifts_confinement(name: str, value: object) -> bool:
    wishes = value if name == "SecurityOpt" and isinstance(value, list) else [None]
    return all(str(wish).replace(":", "=") in _UNCONFINED for wish in wishes)


def words(command: list[str] | str | None) -> list[str]:
    return [command] if isinstance(command, str) else command or []


def variables(entries: list[str]) -> dict[str, str]:
    """An entry with no "=" is one that the client's own environment did not have."""
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def signal_number(text: str) -> int:
    name = "SIG" + text.upper().removeprefix("SIG")
    if name in signal.Signals.__members__:
        return int(signal.Signals[name])
    if text.isascii() and text.isdigit() and len(text) < 3 and 0 < int(text) <= 64:
        return int(text)
    raise InvalidRequest(f"invalid signal: {text}", "give a name such as SIGTERM, or a number up to 64")
