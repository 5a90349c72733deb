"""The client that sandboxctl's commands share."""

import click

from sandboxd.client.sync import Client


def connect() -> Client:
    """A client of the daemon that `--url` and `--token` name. It is closed when the command ends."""
    context = click.get_current_context()
    options = context.find_root().params
    return context.with_resource(Client(options["url"], options["token"]))
