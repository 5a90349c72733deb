"""What sandboxctl does without a daemon."""

import json
import subprocess
import sys

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import sandboxctl
from sandboxd.errors import TemplateError


@pytest.fixture
def invoke(monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("SANDBOXD_URL", f"unix://{tmp_path}/none.sock")
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, command=sandboxctl):
        monkeypatch.setattr(sys, "argv", ["program", *arguments])
        with pytest.raises(SystemExit) as ended:
            output.run(command)
        return ended.value.code, *capfd.readouterr()

    return invoke


def command_paths(command=sandboxctl, path=()):
    yield path
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_paths(command.get_command(context, name), (*path, name))


@pytest.mark.parametrize("path", list(command_paths()), ids=" ".join)
def test_every_help_ends_with_examples(invoke, path):
    status, out, _ = invoke(*path, "--help")
    assert status == 0
    assert " ".join(["sandboxctl", *path]) in out.partition("\nExamples:\n")[2]


def test_start_up_imports_nothing_slow():
    code = (
        "import sys; from sandboxd.cli.sandboxctl import sandboxctl as s;"
        "s.main(['--help'], standalone_mode=False);"
        "sys.exit(', '.join({'rich', 'aiohttp', 'numpy', 'psutil'} & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("stats", 2, "did you mean 'status'?"),
        ("ls --lable a=b", 2, "--label"),
        ("ls --label a", 2, "'a' is not KEY=VALUE"),
        ("ls --label a=1 --label a=2", 2, "one key cannot have two values"),
        ("ls", 1, "none.sock: No such file or directory; start it"),
        ("--url ftp://a ls", 1, "use http://HOST:PORT"),
        ("create --ttl soon", 2, "'soon' is not a duration; write it like"),
        ("create --ttl 0", 2, "give 0.001s to 366d"),
        ("create --count 0", 2, "--count"),
        ("rm", 2, "give either ids or --label; see `sandboxctl rm --help`"),
        ("cp a b", 2, "exactly one side must be ID:PATH"),
        ("cp a:a b:b", 2, "exactly one side must be ID:PATH"),
        ("template build a", 2, "give one of --image, --rootfs, --dockerfile and --from"),
        ("template build a --rootfs none.tar", 2, "'none.tar': No such file"),
        ("template build a --from python --memory lots", 2, "'lots' is not a size"),
        ("template build a --rootfs /dev/null --memory 512", 1, "cannot have 512 B of memory"),
        ("config check none.toml", 1, "cannot read none.toml: No such file"),
        ("config check .", 1, "Is a directory"),
        ("run", 125, "missing argument"),
        ("run --timeout", 125, "requires an argument; see `sandboxctl run --help`"),
        ("run true", 125, "cannot reach sandboxd"),
        ("exec box", 125, "missing argument"),
    ],
)
def test_bad_input_gets_one_line(invoke, line, status, said):
    ended, out, err = invoke(*line.split())
    assert (ended, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("sandboxctl: ")
    assert said in err


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (TemplateError("guest said\n\x1b[2J", "fix"), 1, "p: guest said\\n\\x1b[2J; fix\n"),
        (FileNotFoundError(2, "No such file", "a"), 1, "p: a: No such file; check the path\n"),
        (KeyboardInterrupt(), 130, ""),
        (BrokenPipeError(), 141, ""),
    ],
)
def test_how_a_program_ends(invoke, error, status, said):
    @click.command("p")
    def program():
        raise error

    assert invoke(command=program) == (status, "", said)


def test_a_full_disk_behind_stdout_is_one_line():
    with open("/dev/full", "w") as full:
        code = "from sandboxd.cli.sandboxctl import main; main()"
        ended = subprocess.run([sys.executable, "-c", code, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (1, b"sandboxctl: No space left on device\n")


def test_config_check_shows_what_it_understood(invoke, tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "sandboxd.toml").write_text('[api]\nlisten = "[::1]:7070"\n[leases]\nttl = "1h"')
    (tmp_path / "conf.d/token.toml").write_text('api.tokens.admin = "0123456789abcdef"')
    status, out, _ = invoke("config", "check", "sandboxd.toml")
    assert (status, out.splitlines()) == (
        0,
        [
            "sandboxd.toml      ok",
            "conf.d/token.toml  ok",
            'api.listen = "[::1]:7070"',
            'api.tokens.admin = "(hidden)"',
            "leases.ttl = 3600.0",
        ],
    )
    checked = json.loads(invoke("config", "check", "conf.d/token.toml", "--json")[1])
    assert (len(checked["files"]), checked["settings"]["leases.ttl"]) == (2, 3600)


def test_tables_line_up_and_keep_markup_as_text():
    table = output.format_table(["NAME", "N"], [("大", 1), ("[b]\x1b", 200), (None, 0)], right={"N"})
    assert table.splitlines() == ["NAME       N", "大         1", "[b]\\x1b  200", "-          0"]


@given(st.lists(st.tuples(st.text(), st.text()), max_size=3))
def test_no_text_can_add_a_row_or_steer_the_terminal(rows):
    lines = output.format_table(["A", "B"], rows).split("\n")
    assert len(lines) == len(rows) + 1
    assert all(line.isprintable() for line in lines)


def test_json_is_strict_and_ascii(capsys):
    output.print_json({"text": "\x9b\x7fü", "nan": float("nan")})
    out = capsys.readouterr().out
    assert out.replace("\n", "").isprintable() and out.isascii()
    assert json.loads(out) == {"text": "\x9b\x7fü", "nan": None}
