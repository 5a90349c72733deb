"""The baselines: the quickest plain way to run each task in a fresh sandbox, with no daemon.

Runs as root on the host under test, with the standard library alone: `python3 script.py PLAN.json`.
Each worker is a process that takes a CPU set, a network namespace, a tap and a cgroup once, and keeps them.
"""

from __future__ import annotations

import base64
import ctypes
import fcntl
import json
import multiprocessing
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Plan = dict[str, Any]
Task = dict[str, Any]

_FICLONE = 0x40049409
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_CLONE_NEWNET = 0x40000000
_CGROUP = "/sys/fs/cgroup/benchmark-baseline"
_FIRST_UID = 1_800_000_000
_PATIENCE = 60.0
# Has no effect, except that a guest which has dropped the connection says so.
_NUDGE = struct.pack("<IIQQ", 8, 5, 0, 0)
_LOAD = json.dumps(
    {
        "snapshot_path": "vmstate",
        "mem_backend": {"backend_type": "File", "backend_path": "memory"},
        "resume_vm": True,
    }
).encode()


class Lost(Exception):
    pass


def busy_in(line: str) -> float:
    """The seconds of work in the first line of /proc/stat."""
    user, nice, system, _, _, irq, softirq = map(int, line.split()[1:8])
    return (user + nice + system + irq + softirq) / 100


def busy_seconds() -> float:
    with open("/proc/stat") as stat:
        return busy_in(stat.readline())


def connect(path: str, vmm: subprocess.Popen[bytes]) -> socket.socket:
    pause = 0.0005
    while vmm.poll() is None:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(path)
            return sock
        except (FileNotFoundError, ConnectionRefusedError):
            sock.close()
            time.sleep(pause)
            pause = min(1.5 * pause, 0.01)
    raise Lost(f"the VMM exited with {vmm.returncode}")


def receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := sock.recv(size - len(data))):
            raise ConnectionResetError
        data += part
    return data


def reply(sock: socket.socket) -> bytes:
    return receive(sock, struct.unpack("<IIQ", receive(sock, 16))[0])


def ask_agent(path: str, vmm: subprocess.Popen[bytes], frames: bytes) -> int:
    """The command's exit code. Just after a restore, a connection may close or hang; a resend is safe."""
    give_up, patience = time.monotonic() + _PATIENCE, 1.0
    while time.monotonic() < give_up:
        with connect(path, vmm) as sock, suppress(ConnectionError):
            sock.sendall(b"CONNECT 1024\n")
            if not select.select([sock], [], [], patience)[0]:
                patience *= 2
            elif sock.recv(32).startswith(b"OK"):
                sock.settimeout(_PATIENCE)
                sock.sendall(frames)
                pause = 0.02
                while pause < _PATIENCE and not select.select([sock], [], [], pause)[0]:
                    sock.sendall(_NUDGE)
                    pause *= 2
                reply(sock)
                return int(struct.unpack_from("<II", reply(sock))[1])
    raise Lost("the agent did not answer")


def microvm(plan: Plan, worker: int, task: Task) -> dict[str, float]:
    began, image, uid = time.monotonic(), plan["image"], _FIRST_UID + worker
    jail = f"{plan['folder']}/firecracker/w{worker}"
    root = f"{jail}/root"
    os.makedirs(root)
    memory = f"{image}/memory.node{plan['nodes'][worker]['id']}"
    for name, source in ((plan["drive"], plan["layer"]), ("vmstate", None), ("memory", memory)):
        os.link(source or f"{image}/{name}", f"{root}/{name}")
    with open(f"{image}/scratch.ext4", "rb") as template, open(f"{root}/scratch.ext4", "wb") as scratch:
        os.fchown(scratch.fileno(), uid, uid)
        try:
            fcntl.ioctl(scratch, _FICLONE, template.fileno())
        except OSError:
            subprocess.run(["cp", "--sparse=always", template.name, scratch.name], check=True)
    argv, program = [plan["firecracker"]], plan["firecracker"]
    if plan["way"] == "jailed, shared binary":
        os.mkdir(f"{root}/run")
        os.link(program, f"{root}/run/firecracker")
        program = plan["stand_in"]
    if plan["way"] != "bare":
        argv = [plan["jailer"], "--id", f"w{worker}", "--exec-file", program, "--uid", str(uid)]
        argv += ["--gid", str(uid), "--chroot-base-dir", plan["folder"], "--resource-limit", "no-file=256"]
        argv += ["--"]
    quiet = subprocess.DEVNULL
    vmm = subprocess.Popen([*argv, "--api-sock", "api.sock"], cwd=root, stdin=quiet, stdout=quiet)
    try:
        with connect(f"{root}/api.sock", vmm) as api:
            spawned = time.monotonic()
            api.sendall(b"PUT /snapshot/load HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(_LOAD), _LOAD))
            if not (answer := api.recv(4096)).startswith(b"HTTP/1.1 204"):
                raise RuntimeError(f"the load failed: {answer!r}")
        loaded = time.monotonic()
        code = ask_agent(f"{root}/vsock.sock", vmm, base64.b64decode(task["frames"]))
        answered = time.monotonic()
    finally:
        vmm.kill()
        vmm.wait()
        shutil.rmtree(jail)
    return {"code": code, "spawn": spawned - began, "load": loaded - spawned, "result": answered - began}


def container(plan: Plan, worker: int, task: Task) -> dict[str, float]:
    began, bundle = time.monotonic(), f"{plan['folder']}/bundle{worker}"
    os.makedirs(bundle, exist_ok=True)
    process = {"args": task["argv"], "env": task["env"], "cwd": "/tmp", "user": {"uid": 0, "gid": 0}}
    mounts = [("proc", "/proc"), ("tmpfs", "/dev"), ("tmpfs", "/tmp")]
    specification = {
        "ociVersion": "1.0.0",
        "process": process,
        "root": {"path": f"{plan['folder']}/root", "readonly": True},
        "mounts": [{"type": kind, "source": kind, "destination": path} for kind, path in mounts],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]},
    }
    with open(f"{bundle}/config.json", "w") as file:
        json.dump(specification, file)
    options = {"crun": ["--cgroup-manager=disabled"], "runsc": ["--ignore-cgroups", "--network=none"]}
    argv = [plan["way"], *options[plan["way"]], "--root", f"{plan['folder']}/state"]
    argv += ["run", "--bundle", bundle, f"w{worker}"]
    done = subprocess.run(argv, input=base64.b64decode(task["stdin"]), capture_output=True, check=False)
    if done.returncode != task["code"]:
        raise RuntimeError(f"{plan['way']}: {done.stderr[-500:]!r}")
    return {"code": done.returncode, "result": time.monotonic() - began}


def move_in(plan: Plan, worker: int) -> None:
    if plan["way"] != "bare":
        os.makedirs(f"{_CGROUP}/w{worker}", exist_ok=True)
        with open(f"{_CGROUP}/w{worker}/cgroup.procs", "w") as procs:
            procs.write("0")
    os.sched_setaffinity(0, plan["nodes"][worker]["cpus"])
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        raise OSError("cannot make a network namespace")
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", b"tap0", 0x5002))
        fcntl.ioctl(tun, _TUNSETOWNER, _FIRST_UID + worker)
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)


def work(plan: Plan, worker: int, counter: Any) -> None:
    move_in(plan, worker)
    cycle: Callable[..., dict[str, float]] = container if plan["way"] in ("crun", "runsc") else microvm
    while True:
        with counter.get_lock():
            number, counter.value = counter.value, counter.value + 1
        if number >= len(plan["tasks"]):
            return
        task = plan["tasks"][number]
        try:
            row = cycle(plan, worker, task)
        except (Lost, socket.timeout):  # noqa: UP041 (an alias only from Python 3.10)
            row = {**cycle(plan, worker, task), "lost": 1}
        if row["code"] != task["code"]:
            raise RuntimeError(f"task {number} exited with {row['code']}")
        line = json.dumps({**row, "at": time.monotonic(), "busy": busy_seconds()})
        os.write(1, f"{line}\n".encode())


def main() -> int:
    with open(sys.argv[1]) as file:
        plan = json.load(file)
    context = multiprocessing.get_context("fork")
    counter = context.Value("i", 0)
    workers = [context.Process(target=work, args=(plan, n, counter)) for n in range(len(plan["nodes"]))]
    for worker in workers:
        worker.start()
    for number, worker in enumerate(workers):
        worker.join()
        with suppress(OSError):
            os.rmdir(f"{_CGROUP}/w{number}")
    with suppress(OSError):
        os.rmdir(_CGROUP)
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
