"""Start a process inside its cgroup and network namespace. Safe only in a single-threaded parent."""

import ctypes
import os
import signal
import struct
from typing import Any, NoReturn

_CLONE_NEWNET = 0x40000000
_CLONE_INTO_CGROUP = 0x200000000
_SYS_CLONE3 = 435
_PR_SET_PDEATHSIG = 1
# PyDLL keeps the interpreter's lock, so the child of a raw clone wakes up holding it.
_libc = ctypes.PyDLL(None, use_errno=True)


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def new_network_namespace() -> int:
    """Only the returned descriptor keeps it alive. A named namespace is a mount, and slows every jailer."""
    home = os.open("/proc/self/ns/net", os.O_RDONLY)
    try:
        _check(_libc.unshare(_CLONE_NEWNET))
        try:
            return os.open("/proc/self/ns/net", os.O_RDONLY)
        finally:
            _check(_libc.setns(home, _CLONE_NEWNET))
    finally:
        os.close(home)


def spawn(request: dict[str, Any], namespace: int | None, console: int) -> int:
    pid = _fork_into(request["cgroup"]) if request.get("cgroup") else os.fork()
    if pid == 0:
        _exec_in_child(request, namespace, console)
    return pid


def _fork_into(cgroup: str) -> int:
    # Starting in the cgroup skips the write to cgroup.procs, which waits on a host-wide lock and on RCU.
    target = os.open(cgroup, os.O_PATH | os.O_DIRECTORY)
    try:
        arguments = struct.pack("11Q", _CLONE_INTO_CGROUP, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, target)
        return _check(_libc.syscall(ctypes.c_long(_SYS_CLONE3), arguments, ctypes.c_size_t(len(arguments))))
    finally:
        os.close(target)


def _exec_in_child(request: dict[str, Any], namespace: int | None, console: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(console, 1)
        os.dup2(console, 2)
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"500")  # the OOM killer takes a sandbox before the host's services
        if namespace is not None:
            _check(_libc.setns(namespace, _CLONE_NEWNET))
        if request.get("cpus"):
            os.sched_setaffinity(0, request["cpus"])
        if (uid := request.get("uid")) is not None:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        os.execve(request["argv"][0], request["argv"], request.get("env", {}))
    except BaseException as error:
        os.write(2, f"cannot start {request['argv'][0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)
