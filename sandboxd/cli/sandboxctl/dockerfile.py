"""`sandboxctl template build --dockerfile`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from sandboxd.cli import output
from sandboxd.client.sync import Client
from sandboxd.model.template import Recipe
from sandboxd.model.text import printable

options = output.together(
    click.option(
        "--dockerfile",
        type=click.Path(path_type=Path, exists=True),
        metavar="PATH",
        help="A Dockerfile, or its folder. Its steps may reach what --setup-network allows.",
    ),
    click.option(
        "--context",
        type=click.Path(path_type=Path, exists=True, file_okay=False),
        metavar="DIR",
        help="What the Dockerfile copies from. Default: its folder.",
    ),
    click.option("--build-arg", type=output.PAIR, multiple=True, help="Set one of its ARGs. Repeatable."),
    click.option("--target", metavar="STAGE", help="Default: its last stage."),
    click.option("--no-cache", is_flag=True, help="Run its steps again."),
)


@dataclass(frozen=True)
class DockerfileBuild:
    dockerfile: Path
    context: Path | None
    build_arg: tuple[tuple[str, str], ...]
    target: str | None
    no_cache: bool

    @classmethod
    def take(cls, settings: dict[str, Any]) -> "DockerfileBuild | None":
        """Out of a command's options."""
        own = {name: settings.pop(name) for name in cls.__annotations__}
        if any(own.values()) and not own["dockerfile"]:
            raise click.UsageError("--context, --build-arg, --target and --no-cache go with --dockerfile")
        return cls(**own) if own["dockerfile"] else None

    def run(self, client: Client, given: dict[str, Any]) -> Recipe:
        """`given` has the fields that the options set. The result has any template's defaults for them."""
        recipe = client.build_dockerfile(
            self.dockerfile / "Dockerfile" if self.dockerfile.is_dir() else self.dockerfile,
            self.context,
            log=_show,
            target=self.target or "",
            arguments=dict(self.build_arg),
            no_cache=self.no_cache,
            network=given.get("setup_network", "none"),
            **{key: given[key] for key in ("vcpus", "memory", "disk") if key in given},
        )
        defaults = Recipe()
        return replace(recipe, vcpus=defaults.vcpus, memory=defaults.memory, disk=defaults.disk, pool=None)


def _show(text: str) -> None:
    """A step's output must not steer the terminal."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").expandtabs().split("\n")
    click.echo("\n".join(map(printable, lines)), err=True, nl=False)
