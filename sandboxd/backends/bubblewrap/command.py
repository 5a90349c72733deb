"""Bubblewrap's command line. guest/container.c does the rest of the set-up from inside."""

from pathlib import Path

from sandboxd.backends.base import Root
from sandboxd.model.template import Recipe

SOCKET_NAME = "agent.sock"


def bubblewrap_command(
    bwrap: str,
    agent: Path,
    root: Root,
    link: Path,
    recipe: Recipe,
    pids: int,
    first_id: int | None,
) -> list[str]:
    """The agent will listen in the folder `link`, and exits when nobody reads its stdout."""
    # Bubblewrap maps a single id. To get a range, the agent starts as root and makes these itself.
    single_id = [
        "--unshare-user",
        "--uid",
        "0",
        "--gid",
        "0",
        "--unshare-net",
        "--unshare-ipc",
        "--unshare-uts",
    ]
    return [
        bwrap,
        *(single_id if first_id is None else ()),
        *("--unshare-pid", "--unshare-cgroup-try", "--as-pid-1", "--die-with-parent", "--clearenv"),
        # With CAP_SYS_BOOT, reboot(2) would end the sandbox and leave no proof of who did it.
        *("--cap-add", "ALL", "--cap-drop", "CAP_SYS_BOOT"),
        *("--ro-bind", str(agent), "/sandboxd-agent"),
        *(word for i, layer in enumerate(root.layers) for word in ("--ro-bind", str(layer), f"/lower/{i}")),
        *("--bind", str(link), "/link"),
        *("--dev", "/dev", "--proc", "/proc", "--chdir", "/"),
        *("/sandboxd-agent", "--container", *map(str, (recipe.disk, first_id or 0, recipe.memory, pids))),
        *(str(len(root.layers)), *root.folders),
    ]
