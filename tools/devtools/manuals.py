"""Man pages and shell completion, from the commands' own help. It runs in .venv, where they import."""

import gzip
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from sandboxd.cli.daemon import daemon
from sandboxd.cli.labsweep import labsweep
from sandboxd.cli.output import completion_variable
from sandboxd.cli.sandboxctl import sandboxctl
from sandboxd.version import __version__

PROGRAMS = {"sandboxd": daemon, "sandboxctl": sandboxctl, "labsweep": labsweep}
SECTION = 1


def escape(text: str) -> str:
    """No line of the result is a request to roff."""
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga")):
        text = text.replace(plain, escaped)
    text = "".join(c if c.isascii() else f"\\[u{ord(c):04X}]" for c in text)
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in text.splitlines())


def _verbatim(text: str) -> str:
    return f".nf\n{escape(text)}\n.fi"


def _name(context: click.Context) -> str:
    return "-".join(_path(context))


def _path(context: click.Context) -> list[str]:
    return [*(_path(context.parent) if context.parent else ()), str(context.info_name)]


def _children(context: click.Context) -> Iterator[click.Context]:
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield click.Context(command, context, name, **command.context_settings)


def page(context: click.Context, date: str) -> str:
    command, name = context.command, _name(context)
    about = "\n\n".join(inspect.cleandoc(text) for text in (command.help, command.epilog) if text)
    lines = [
        f'.TH {escape(name.upper())} {SECTION} {date} "sandboxd {__version__}" "sandboxd manual"',
        ".nh\n.ad l",
        f".SH NAME\n{escape(name)} \\- {escape(command.get_short_help_str(200))}",
        f".SH SYNOPSIS\n.B {escape(' '.join(_path(context)))}",
        escape(" ".join(command.collect_usage_pieces(context))),
        ".SH DESCRIPTION",
        "\n.PP\n".join(
            _verbatim(part.removeprefix("\b\n")) if part.startswith("\b") else escape(part)
            for part in about.split("\n\n")
        ),
        ".SH OPTIONS",
    ]
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            lines += [f".TP\n\\fB{escape(record[0])}\\fR", escape(record[1])]
    if children := list(_children(context)):
        lines.append(".SH COMMANDS")
        for child in children:
            summary = child.command.get_short_help_str(200)
            lines += [f".TP\n.BR {escape(_name(child))} ({SECTION})", escape(summary)]
    if examples := getattr(command, "examples", ""):
        lines += [".SH EXAMPLES", _verbatim(examples)]
    related = [_name(context.parent)] if context.parent else [other for other in PROGRAMS if other != name]
    lines += [".SH SEE ALSO", ",\n".join(f".BR {escape(other)} ({SECTION})" for other in related)]
    return "\n".join(filter(None, lines)) + "\n"


def pages(context: click.Context, date: str) -> Iterator[tuple[str, str]]:
    yield _name(context), page(context, date)
    for child in _children(context):
        yield from pages(child, date)


def completion(shell: str, name: str) -> str:
    kind = get_completion_class(shell)
    assert kind
    script = kind(PROGRAMS[name], {}, name, completion_variable(name)).source()
    # Where click has nothing to offer, bash then offers file names.
    return script.replace("complete -o nosort", "complete -o nosort -o default")


def write(out: Path, date: str) -> None:
    for folder in ("man", "bash", "zsh", "fish"):
        (out / folder).mkdir()
    for name, command in PROGRAMS.items():
        for title, text in pages(click.Context(command, None, name, **command.context_settings), date):
            (out / f"man/{title}.{SECTION}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
        for shell, file in (("bash", name), ("zsh", f"_{name}"), ("fish", f"{name}.fish")):
            (out / shell / file).write_text(completion(shell, name))


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
