"""`sandboxctl cp`."""

import re
import sys

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import connect

_IN_SANDBOX = re.compile(r"([^/:]+):(.*)", re.DOTALL)
_NAMED = 10


@output.command(
    examples="""
        sandboxctl cp solution.py $id:
        sandboxctl cp ./project $id:/workspace      # makes /workspace/project
        sandboxctl cp ./project/. $id:/workspace    # only what is in it
        sandboxctl cp $id:results ./results
        sandboxctl cp $id:log.txt - | tail
    """,
)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("target")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="Who owns what is copied in.")
@click.option("-r", "-R", "--recursive", is_flag=True, hidden=True, expose_value=False)  # out of habit
def cp(sources: tuple[str, ...], target: str, user: str | None) -> None:
    """Copy files and directories into or out of a sandbox.

    Write ID:PATH for the sandbox's side; a relative PATH starts at its workdir. `-` is stdin or stdout.
    A source goes inside a TARGET that is a directory or ends in a slash, and otherwise becomes TARGET.

    A file is replaced only once all of it has arrived. Out of a directory, devices, pipes and links that
    lead outside it are left out, and named on stderr.
    """
    into = _IN_SANDBOX.fullmatch(target)
    origins = [_IN_SANDBOX.fullmatch(source) for source in sources]
    if any(bool(origin) == bool(into) for origin in origins):
        raise click.UsageError("exactly one side must be ID:PATH; put ./ before a local name with a colon")
    if "" in (*sources, target):
        raise click.UsageError("a path is empty")
    if len(sources) > 1 and target != "-" and not target.endswith(("/", ":")):
        target += "/"
        into = _IN_SANDBOX.fullmatch(target)
    client = connect()
    for source, origin in zip(sources, origins, strict=True):
        if into and source == "-":
            client.get(into[1]).write(into[2], sys.stdin.buffer, user=user)
        elif into:
            _name(client.get(into[1]).copy_in(source, into[2] or ".", user=user))
        elif origin and target == "-":
            sys.stdout.buffer.writelines(client.get(origin[1]).read_chunks(origin[2] or "."))
        elif origin:
            left_out = client.get(origin[1]).copy_out(origin[2] or ".", target)
            _name(left_out[:_NAMED])
            if (more := len(left_out) - _NAMED) > 0:
                output.note(f"left out {more} more; to keep them all, `exec` tar and save its output")


def _name(left_out: list[tuple[str, str]]) -> None:
    for name, reason in left_out:
        output.note(f"left out {name}: {reason}")
