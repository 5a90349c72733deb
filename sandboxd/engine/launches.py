"""How a command line becomes what the agent runs."""

import secrets
from collections.abc import Mapping

from sandboxd.errors import LimitExceeded, TemplateError
from sandboxd.guestlink import GuestLink, Launch
from sandboxd.guestlink.arguments import LONGEST_STRING, measure
from sandboxd.model.command import CommandLine
from sandboxd.model.template import Recipe
from sandboxd.model.units import MIB, format_size

_DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_MAX_ENV = MIB
_STEP_OUTPUT = 2048
# Characters, of up to four bytes each.
_PIECE = LONGEST_STRING // 4 - 1


def argv_of(command: CommandLine) -> list[str]:
    if not isinstance(command, str):
        return command
    if len(command.encode(errors="replace")) < LONGEST_STRING:
        return ["/bin/sh", "-c", command]
    # Linux takes no argument this long, so the shell joins it from pieces.
    pieces = [command[start : start + _PIECE] for start in range(0, len(command), _PIECE)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return ["/bin/sh", "-c", f'eval "set --; {joined}"', "/bin/sh", *pieces]


def environment(recipe: Recipe, *layers: Mapping[str, str]) -> dict[str, str]:
    env = _DEFAULT_ENV | recipe.env
    for layer in layers:
        env.update(layer)
    return env


def check_sandbox_env(env: Mapping[str, str]) -> None:
    """Refuse an environment that would leave the sandbox's commands no room for their own."""
    measure((), env)
    if sum(len(text.encode(errors="replace")) for text in (*env, *env.values())) > _MAX_ENV:
        raise LimitExceeded(f"the environment is over {format_size(_MAX_ENV)}", "write large data to a file")


def guest_path(recipe: Recipe, path: str | None) -> str:
    """Relative paths start at the workdir. `..` is left to the guest, which knows its links."""
    if path is None:
        return recipe.workdir
    return path if path.startswith("/") else f"{recipe.workdir.rstrip('/')}/{path}"


def guest_user(recipe: Recipe, user: str | None) -> str:
    """Root needs no entry in the image's /etc/passwd."""
    name = user or recipe.user
    return "" if name == "root" else name


async def run_step(link: GuestLink, recipe: Recipe, step: str, command: CommandLine) -> None:
    """Run one of the recipe's own commands, which must succeed."""
    command_id = f"{step}-{secrets.token_hex(8)}"
    launch = Launch(
        argv_of(command),
        environment(recipe),
        recipe.workdir,
        guest_user(recipe, None),
        max_output=_STEP_OUTPUT,
    )
    outcome = await link.run(command_id, launch)
    link.release(command_id)
    if outcome.exit.exit_code:
        said = " | ".join((outcome.stderr or outcome.stdout).decode(errors="replace").splitlines()[-3:])
        how = "ran out of memory" if outcome.exit.oom_killed else f"exited with {outcome.exit.exit_code}"
        raise TemplateError(f"the {step} command {how}" + (f": {said}" if said else ""), f"correct `{step}`")
