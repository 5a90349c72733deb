"""How every program here reads its arguments, prints, and fails."""

import json
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NoReturn, TypeVar

import click
import msgspec

from sandboxd.errors import SandboxdError
from sandboxd.model.text import printable
from sandboxd.model.units import parse_duration, parse_size

T = TypeVar("T")


def completion_variable(program: str) -> str:
    return f"_{program.upper().replace('-', '_')}_COMPLETE"


def run(command: click.Command, name: str | None = None) -> NoReturn:
    """Run a program. Any expected failure is one line on stderr: status 2 for bad usage, else 1."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a label may hold what the locale cannot show
            stream.reconfigure(errors="backslashreplace")
    name = name or command.name or "sandboxd"
    if instruction := os.environ.get(variable := completion_variable(name)):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(command, {}, name, variable, instruction))
    # Not `command.main`, which has words and statuses of its own for Ctrl-C and closed pipes.
    with _reporting(name):
        try:
            with command.make_context(name, sys.argv[1:]) as context:
                command.invoke(context)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    sys.exit(0)


@contextmanager
def _reporting(program: str, failure: int | None = None) -> Iterator[None]:
    try:
        yield
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        _drop_stdout()
        sys.exit(128 + signal.SIGPIPE)
    except (SandboxdError, OSError, click.ClickException) as error:
        if type(error).__name__ == "NoArgsIsHelpError":  # only in click 8.2 and later
            click.echo(str(error), err=True)
        else:
            click.echo(f"{program}: {printable(describe(error))}", err=True)
        if isinstance(error, OSError):
            _drop_stdout()
        sys.exit(failure or getattr(error, "exit_code", 1))


def _drop_stdout() -> None:
    """Python flushes it once more at exit, and would complain aloud if that failed too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def describe(error: Exception) -> str:
    """The cause and, where one is known, the fix."""
    if isinstance(error, click.UsageError) and error.ctx:
        cause = " ".join(error.format_message().split()).removesuffix(".")
        joint = " See" if cause.endswith(("?", "?)")) else "; see"
        return f"{cause[:1].lower()}{cause[1:]}{joint} `{error.ctx.command_path} --help`"
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        where = f"{os.fsdecode(path)}: " if isinstance(path, str | bytes | os.PathLike) else ""
        fixes = {FileNotFoundError: "; check the path", PermissionError: "; check its owner and mode"}
        return f"{where}{error.strerror}{fixes.get(type(error), '') if where else ''}"
    return str(error)


def note(message: str) -> None:
    """Tell the user something that is not data: one line on stderr."""
    context = click.get_current_context(silent=True)
    program = f"{context.find_root().info_name}: " if context else ""
    click.echo(program + printable(message), err=True)


class Command(click.Command):
    """A command whose help ends with `examples`. `failure` replaces the exit status of its errors."""

    def __init__(self, *arguments: Any, examples: str = "", failure: int | None = None, **options: Any):
        super().__init__(*arguments, **options)
        self.examples = textwrap.dedent(examples).strip()
        self.failure = failure
        self.context_settings.setdefault("help_option_names", ["-h", "--help"])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_epilog(ctx, formatter)
        if self.examples:
            with formatter.section("Examples"):
                formatter.write(textwrap.indent(self.examples, "  ") + "\n")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with self._failing(ctx):
            try:
                return super().parse_args(ctx, args)
            except click.UsageError as error:
                error.ctx = error.ctx or ctx
                raise

    def invoke(self, ctx: click.Context) -> Any:
        with self._failing(ctx):
            return super().invoke(ctx)

    @contextmanager
    def _failing(self, ctx: click.Context) -> Iterator[None]:
        if self.failure is None:
            yield
        else:
            with _reporting(ctx.find_root().info_name or "", self.failure):
                yield


class Group(Command, click.Group):
    """Its `command` decorator takes `examples` too."""

    command_class = Command


def group(name: str | None = None, *, examples: str) -> Callable[[Callable[..., Any]], Group]:
    return click.group(name, cls=Group, examples=examples)


command = partial(click.command, cls=Command)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(data: object) -> None:
    """Structs and dataclasses become objects, bytes base64, and NaN null. The text is all ASCII."""
    click.echo(json.dumps(json.loads(msgspec.json.encode(data, enc_hook=_plain)), indent=2))


def show(data: T, as_json: bool, print_plainly: Callable[[T], object]) -> None:
    (print_json if as_json else print_plainly)(data)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def format_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> str:
    """Plain text, a line for each row and no cell cut, so that grep and awk work. None shows as `-`.

    Control characters are spelt out. To show the table through rich, wrap it in `rich.text.Text`.
    """
    return _align([columns, *rows], [column in right for column in columns])


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> None:
    click.echo(format_table(columns, rows, right))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """One thing's names and values, a pair on each line."""
    click.echo(_align(fields, [False, False]))


def _align(rows: Iterable[Sequence[object]], right: Sequence[bool]) -> str:
    cells = [["-" if cell is None or cell == "" else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [p + cell if r else cell + p for cell, p, r in zip(row, pads, right, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A parameter that `parse` reads. Its ValueError becomes the usage error."""

    def __init__(self, name: str, parse: Callable[[Any], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def within(name: str, parse: Callable[[Any], float], least: float, most: float, refusal: str) -> Parsed:
    """A parameter with a range. `refusal` follows a value that lies outside it."""

    def checked(text: object) -> float:
        if not least <= (value := parse(text)) <= most:
            raise ValueError(f"{text!r} {refusal}")
        return value

    return Parsed(name, checked)


def together(*decorators: Callable[[Any], Any]) -> Callable[[T], T]:
    """Several options as one decorator."""
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def selector(labels: Collection[tuple[str, str]]) -> dict[str, str]:
    if len(dict(labels)) < len(set(labels)):
        raise click.UsageError("a sandbox must have every --label, so one key cannot have two values")
    return dict(labels)


def _parse_pair(value: str | tuple[str, str]) -> tuple[str, str]:
    if isinstance(value, tuple):
        return value
    key, equals, rest = value.partition("=")
    if not (key and equals):
        raise ValueError(f"{value!r} is not KEY=VALUE")
    return key, rest


#: Bytes.
SIZE = Parsed("size", parse_size)
#: Seconds.
DURATION = Parsed("duration", parse_duration)
#: A (key, value) tuple. With `multiple=True`, pass the result to `dict`.
PAIR = Parsed("key=value", _parse_pair)
