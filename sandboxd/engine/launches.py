"""How a command line becomes what the agent runs."""

import secrets
from collections.abc import Mapping

from sandboxd.errors import TemplateError
from sandboxd.guestlink import GuestLink, Launch
from sandboxd.model.command import CommandLine
from sandboxd.model.template import Recipe

_DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_STEP_OUTPUT = 2048


def argv_of(command: CommandLine) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command


def environment(recipe: Recipe, *layers: Mapping[str, str]) -> dict[str, str]:
    env = _DEFAULT_ENV | recipe.env
    for layer in layers:
        env.update(layer)
    return env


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
