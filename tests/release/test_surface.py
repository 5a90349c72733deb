"""Names, arguments, models, flags and config keys of the release, against this checkout's."""

import json
import re
import subprocess
from typing import Literal, TypedDict, Unpack

import click
import pytest
from msgspec import defstruct

from tests.release import surface
from tests.release.release import TODAY, cut_to, output_of, release, unpack
from tests.release.surface import Surface, public_names

# Wrong results of the release. A fault of the host is worth another try.
CORRECTED = (":HostError no longer has retryable = False",)


def surface_of(version):
    names = json.dumps(public_names(release().tree))
    described = json.loads(output_of(*version.python, surface.__file__, input=names))
    assert described.pop("tree") == str(version.tree)
    return Surface(**described)


@pytest.fixture(scope="module")
def released():
    return surface_of(release())


def test_all_that_the_release_offered_is_still_offered(released):
    breaks = [it for it in released.breaks_in(surface_of(TODAY)) if not it.endswith(CORRECTED)]
    assert not breaks, "\n".join(breaks)


def test_the_description_reaches_each_part_of_the_release(released):
    assert set(public_names(release().tree)) <= released.offers.keys()
    for subject, sentence in {
        "sandboxd:AsyncSandbox.exec": "takes memory_limit=",
        "sandboxd:Client": "has the default retry_for=60.0",
        "sandboxd:ExecResult": "has ok",
        "sandboxd:NodeLost": "is a SandboxLost",
        "sandboxd:SandboxLost": "has status = 502",
        "sandboxd.model.sandbox:SandboxInfo.state": "may hold 'paused'",
        "sandboxd.sweep.tasks:load_tasks": "can be called",
        "sandboxd.inspect_provider:SandboxdConfig": "takes workdir=",
        "pyproject.toml": "has the entry point sandboxd in inspect_ai",
        "$ sandboxd": "takes --check as a flag",
        "$ sandboxctl template build": "takes --image with a value",
        "$ labsweep run": "takes --mode barrier",
    }.items():
        assert sentence in released.offers[subject]
    tags = {match[1] for subject in released.offers if (match := re.match(r"the record type=(\w+)", subject))}
    assert tags == {"Leased", "Renewed", "Began", "Fed", "Stopped", "Delivered", "Held", "Released"}


def test_every_config_key_is_read_as_the_release_read_it(tmp_path):
    every_key = re.sub(r"(?m)^#(?=[a-z_]+ = )(?!image =)", "", (release().tree / "sandboxd.toml").read_text())
    every_key = every_key.replace("replace-with", "made-for-tests")
    config = tmp_path / "sandboxd.toml"
    config.write_text(f'{every_key}\n[templates.other]\nimage = "registry.example/other:1"\n')
    then, now = (
        json.loads(output_of(*version.program("sandboxctl"), "config", "check", config, "--json"))["settings"]
        for version in (release(), TODAY)
    )
    assert then["density"] == 64 and then["templates.other.image"]
    assert cut_to(then, now) == then


def test_a_clone_without_the_release_is_told_what_to_do(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    with pytest.raises(AssertionError, match="git fetch --unshallow"):
        unpack(tmp_path, tmp_path / "tree")


def with_options(**keys):
    def function(**options: Unpack[TypedDict("Options", keys, total=False)]): ...

    return function


def model(name, *fields):
    return defstruct(name, fields, kw_only=True)


def error(base, status):
    return type("Lost", (base,), {"status": status})


def command(*flags, **settings):
    return click.Command("it", params=[click.Option(flags, **settings)])


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (lambda a, b=1: 0, lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1: 0, lambda a, b=2: 0, "no longer has the default b=1"),
        (lambda a, b: 0, lambda b, a: 0, "no longer takes a at position 0"),
        (lambda a: 0, lambda a, b: 0, "now requires b"),
        (with_options(ttl=int), with_options(ttl=int, disk=int), None),
        (with_options(ttl=int), lambda *, ttl=None: 0, None),
        (with_options(ttl=int), with_options(life=int), "no longer takes ttl="),
        (model("Info", ("a", int)), model("Info", ("a", int), ("b", int, 0)), None),
        (model("Info", ("a", int)), model("Info", ("a", int), ("b", int)), "now requires the field b"),
        (model("Info", ("a", int)), model("Info", ("a", int | None)), "now may hold None"),
        (model("Info", ("a", Literal["x"])), model("Info", ("a", Literal["x", "y"])), "now may hold 'y'"),
        (model("Request", ("a", Literal["x"])), model("Request", ("a", Literal["x", "y"])), None),
        (model("Request", ("a", int | str)), model("Request", ("a", int)), "no longer may hold Str"),
        (error(OSError, 502), error(OSError, 500), "no longer has status = 502"),
        (error(OSError, 502), error(Exception, 502), "no longer is a OSError"),
        (command("--out"), command("-o", "--out"), None),
        (command("-o", "--out"), command("--out"), "no longer takes -o"),
        (command("--out"), command("--out", required=True), "now requires --out"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(before, after, said):
    then, now = Surface(), Surface()
    for described, value in ((then, before), (now, after)):
        add = described.add_command if isinstance(value, click.Command) else described.add_value
        add("it", value)
    breaks = then.breaks_in(now)
    assert said in "\n".join(breaks) if said else not breaks
    assert "it is gone" in then.breaks_in(Surface())
