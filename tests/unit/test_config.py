import codecs
import re
import tomllib
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.config import load_config, parse_config
from sandboxd.config.files import main_file
from sandboxd.config.overrides import KEYS, current_settings, with_overrides
from sandboxd.config.parse import dotted_keys
from sandboxd.config.schema import NEEDS_RESTART, RECIPE_KEYS
from sandboxd.config.show import shown_settings
from sandboxd.errors import ConfigError
from sandboxd.model.units import MIB

SHIPPED = Path(__file__).parents[2] / "sandboxd.toml"
ALL_KEYS = [*dotted_keys(), *(f"templates.python.{key}" for key in RECIPE_KEYS)]
TOKEN = "0123456789abcdef0123"
SAMPLE = '# größe\ndensity = 8\n[commands]\ntimeout = "30s"\n[templates.python]\nmemory = "512M"\n'


@pytest.fixture
def load(tmp_path):
    def load(content, **drop_ins):
        for name, text in drop_ins.items():
            (tmp_path / "conf.d").mkdir(exist_ok=True)
            (tmp_path / "conf.d" / f"{name}.toml").write_text(text)
        (tmp_path / "sandboxd.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "sandboxd.toml")

    return load


def flatten(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict) and key not in ("env", "languages"):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def nest(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def test_the_shipped_file_changes_nothing():
    assert load_config(SHIPPED) == parse_config({})


def test_the_shipped_file_shows_every_key_with_its_true_default():
    uncommented = tomllib.loads(
        re.sub(r"(?m)^#(?=\w+ = )", "", SHIPPED.read_text().replace("replace-with", TOKEN))
    )
    assert sorted(dict(flatten(uncommented))) == sorted(ALL_KEYS)
    defaults, shown = shown_settings(parse_config({})), shown_settings(parse_config(uncommented))
    # A key that is unset by default shows an example. So does the long warm-up.
    wrong = [key for key, value in defaults.items() if value is not None and shown[key] != value]
    assert wrong == ["templates.python.warmup"]
    assert parse_config(uncommented).socket == parse_config({}).socket


def test_key_lists_name_real_keys():
    assert set(KEYS) <= set(ALL_KEYS)
    assert [key for key in NEEDS_RESTART if not any(f"{k}.".startswith(f"{key}.") for k in ALL_KEYS)] == []


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
        SAMPLE.encode("utf-16-le"),
        SAMPLE.encode("utf-32"),
        SAMPLE.rstrip().encode(),
        SAMPLE.encode() + b"\x1a",
        SAMPLE.replace('"30s"', "30").replace("512M", "512MiB").encode(),
    ],
    ids=range(11),
)
def test_files_as_people_save_them(load, saved):
    config = load(saved)
    assert (config.density, config.commands.timeout, config.templates["python"].memory) == (8, 30, 512 * MIB)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("densty = 4", "unknown key densty; did you mean 'density'?"),
        ("[polo]\nsize = 4", "unknown key polo; did you mean 'pool'?"),
        ("[template.big]\nvcpus = 4", "did you mean 'templates'?"),
        ("[pool]\nrefill-concurrency = 4", "did you mean 'refill_concurrency'?"),
        ("[pool]\ndensity = 4", "unknown key pool.density; move it above the first [section]"),
        ("ttl = 4", "unknown key ttl; move it under [leases]"),
        ("[timeouts]\nttl = 4", "move it under [leases]"),
        # What appending a line to the shipped file does.
        ("[templates.python]\ndensity = 4", "move it above the first [section]"),
        ('memory = "1G"', "move it under [templates.NAME]"),
        ("[templates]\nmemory = 4", "move it under [templates.NAME]"),
        ("[templates.python]\nmemroy = 4", "did you mean 'memory'?"),
        ("pool = 4", "pool is a section, not a value"),
        ('density = "4"', "density: '4' is not possible; give a whole number from 1 to 100000, unquoted"),
        ("density = true", "give a whole number"),
        ('backend = "firecraker"', "did you mean 'firecracker'?"),
        ('store = "store"', "not an absolute path"),
        ('[trace]\nprobes = "false"', "write true or false, without quotes"),
        ("[leases]\nttl = 0", "leases.ttl: 0 is not possible"),
        ('[leases]\nttl = "soon"', "leases.ttl: 'soon' is not a duration"),
        ("[templates.python]\nmemory = 512", "cannot have 512 B of memory; give whole MiB from 128 MiB"),
        ('[templates.python]\ndisk = "9000T"', "cannot have 9000 TiB of disk"),
        ('[templates.python]\nmemory = "lots"', "templates.python.memory: 'lots' is not a size"),
        ("[templates.python]\nmemory = 512M", "line 2"),
        ("backend = \u201cbubblewrap\u201d", "straight quotes"),
        ("[pool]\nsize = 1\n[pool]\nsize = 2", "set each key, and begin each section, once"),
        ("[templates.big]\nvcpus = 2", "templates.big has no rootfs"),
        ('[templates.python3.12]\nrootfs = "/a.tar"', '[templates."python3.12"]'),
        ('[templates."a b"]\nrootfs = "/a.tar"', "is not a template name"),
        ('[api]\nlisten = "127.0.0.1:7070"', "api.listen is set without a token"),
        ('[api]\nlisten = ":7070"', "is not an address"),
        ('[api.tokens]\nadmin = "replace-with-a-random-token"', "the example token"),
        ('[host]\nreserved_cpus = "0..3"', "is not a CPU list"),
        ("density\xa0= 1", "line 1, column 8); delete the invisible character U+00A0"),
        ('"a\\nb" = 1', "unknown key a\\nb"),
        ("# größe".encode("latin-1"), "line 1 is not UTF-8; save the file as UTF-8"),
    ],
)
def test_a_mistake_gets_one_line_with_file_cause_and_fix(load, tmp_path, content, said):
    with pytest.raises(ConfigError) as caught:
        load(content)
    assert said in str(caught.value)
    assert str(caught.value).startswith(f"{tmp_path}/sandboxd.toml: ")
    assert str(caught.value).isprintable()
    assert caught.value.hint


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*/none.toml: No such file"):
        load_config(tmp_path / "none.toml")


def test_secrets_are_neither_quoted_nor_shown(load):
    with pytest.raises(ConfigError) as caught:
        load('[api.tokens]\nadmin = "hunter2"')
    assert "hunter2" not in str(caught.value)
    config = load(f'[api.tokens]\nadmin = "{TOKEN}"\n[templates.python]\nenv = {{ KEY = "hunter2" }}')
    assert config.api.tokens.admin == TOKEN
    assert TOKEN not in repr(config)
    assert not re.search(f"{TOKEN}|hunter2", str(shown_settings(config)))


def test_drop_ins_win_by_name_and_complete_each_other(load, tmp_path):
    config = load(
        'density = 1\n[api]\nlisten = "[::1]:7070"\n[pool]\nsize = 3',
        b="density = 3",
        a=f'density = 2\n[pool]\nrefill_concurrency = 5\n[api.tokens]\nadmin = "{TOKEN}"',
        **{".#lock": "not toml"},
    )
    assert (config.density, config.pool.size, config.pool.refill_concurrency) == (3, 3, 5)
    assert config.api.listen == ("::1", 7070)
    assert main_file(tmp_path / "conf.d/a.toml") == tmp_path / "sandboxd.toml"
    assert main_file(tmp_path / "conf.d/none.toml") == tmp_path / "conf.d/none.toml"


def test_the_file_with_the_mistake_is_blamed(load):
    with pytest.raises(ConfigError, match=r"conf.d/a.toml: density"):
        load("density = 1", a="density = 0", b="[pool]\nsize = 1")
    with pytest.raises(ConfigError, match=r"/sandboxd.toml: unknown key host.x"):
        load("[host]\nx = 1", a="density = 1")


def test_templates_are_changed_added_and_disabled(load):
    assert load("[templates.python]\nvcpus = 2").templates["python"].warmup
    assert load("[templates.python]\nwarmup = []").templates["python"].warmup is None
    config = load('[templates.python]\nenabled = false\n[templates."go1.22"]\nrootfs = "/go.tar"')
    assert {name: recipe.rootfs for name, recipe in config.templates.items()} == {"go1.22": "/go.tar"}


values = st.recursive(
    st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=8) | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.sampled_from([*ALL_KEYS, "api", "api.tokens", "templates", "templates.x"]), values)
def test_any_value_is_read_or_refused_in_one_line(key, value):
    try:
        assert parse_config(nest(key, value)).source == nest(key, value)
    except ConfigError as error:
        assert error.hint
        assert str(error).isprintable()


def test_overrides_lie_over_the_config_and_leave_it_alone():
    config = parse_config({"density": 4, "pool": {"refill_concurrency": 3}})
    wanted = {"density": 9, "pool.size": 0, "placement": "core", "trace.probes": False}
    changed = with_overrides(config, {**wanted, "templates.python.memory": "1G"})
    assert {key: attrgetter(key)(changed) for key in wanted} == wanted
    assert current_settings(changed)["pool.refill_concurrency"] == 3
    assert changed.templates["python"].memory == 1024 * MIB
    assert with_overrides(config, {}) == config
    assert config.source == {"density": 4, "pool": {"refill_concurrency": 3}}


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"store": "/tmp"}, "'store' cannot be overridden"),
        ({"pool.sise": 1}, "did you mean 'pool.size'"),
        ({"density": 0}, "density: 0 is not possible"),
        ({"templates.other.vcpus": 2}, "'other' is not in the config file"),
        ({"templates.python.rootfs": "/etc"}, "cannot be overridden"),
    ],
)
def test_bad_overrides_are_refused(wanted, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        with_overrides(parse_config({}), wanted)
