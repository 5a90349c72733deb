"""`sandboxctl config`."""

import json
from pathlib import Path

import click

from sandboxd.cli import output
from sandboxd.config import DEFAULT_PATH, Config, load_config, parse_config
from sandboxd.config.files import config_files, main_file
from sandboxd.config.show import shown_settings
from sandboxd.model.text import printable


@output.group(examples="sandboxctl config check /etc/sandboxd/sandboxd.toml")
def config() -> None:
    """Check config files."""


@config.command(
    examples="""
        sudo sandboxctl config check && sudo systemctl reload sandboxd
        sandboxctl config check ./sandboxd.toml --json | jq .settings
    """
)
@click.argument("file", type=click.Path(readable=False, path_type=Path), default=DEFAULT_PATH)
@output.json_option
def check(file: Path, as_json: bool) -> None:
    """Read FILE and its drop-ins as the daemon would, and show what differs from the defaults.

    FILE is /etc/sandboxd/sandboxd.toml unless given. No daemon is needed. Sizes are shown in bytes and
    durations in seconds. Tokens and the values of environment variables are hidden.
    """
    file = main_file(file)
    loaded = load_config(file)
    settings = shown_settings(loaded)
    files = config_files(file)
    if as_json:
        output.print_json({"files": files, "settings": settings})
        return
    # The backend changes the built-in template, which is no change of the user's.
    defaults = shown_settings(parse_config({"backend": loaded.backend})) | {"backend": Config.backend}
    output.print_fields((str(path), "ok") for path in files)
    for key, value in settings.items():
        if value != defaults.get(key):
            click.echo(printable(f"{key} = {json.dumps(value, ensure_ascii=False)}"))
