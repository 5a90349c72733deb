import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.model.text import printable, suggest
from sandboxd.model.units import (
    GIB,
    KIB,
    MIB,
    TIB,
    format_cpu_list,
    format_duration,
    format_size,
    parse_cpu_list,
    parse_duration,
    parse_size,
)


@pytest.mark.parametrize(
    "text", ["512M", "512MB", "512MiB", "512Mi", "512m", " 512 MiB ", "512\xa0MiB", "0.5G"]
)
def test_every_spelling_of_a_size_is_binary(text):
    assert parse_size(text) == 512 * MIB


@pytest.mark.parametrize(
    "value", ["", "M", "-1", "1,5G", "1e3", "512MBs", "5 12M", "1.5", -1, 1.5, True, None]
)
def test_what_is_no_size_is_refused(value):
    with pytest.raises(ValueError, match="is not a size; write it like"):
        parse_size(value)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (30, 30),
        ("30", 30),
        ("30s", 30),
        ("30 S", 30),
        ("30 seconds", 30),
        (".5", 0.5),
        (".5s", 0.5),
        ("250ms", 0.25),
        ("5m", 300),
        ("5 minutes", 300),
        ("1h30m", 5400),
        ("1 hour 30 min", 5400),
        ("2d", 172800),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    "value", ["", "s", "-1", "1h30", "1,5s", "5 months", "inf", math.inf, math.nan, -1, 10**400, True, None]
)
def test_what_is_no_duration_is_refused(value):
    with pytest.raises(ValueError, match="is not a duration; write it like"):
        parse_duration(value)


@given(st.integers(0, 100 * TIB))
def test_a_printed_size_reads_back_to_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.051)


@given(st.integers(1, 1023), st.sampled_from([1, KIB, MIB, GIB, TIB]))
def test_a_whole_size_reads_back_exactly(count, unit):
    assert parse_size(format_size(count * unit)) == count * unit


@given(st.floats(0.001, 1e8))
def test_a_printed_duration_reads_back_to_within_its_rounding(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.26)


@given(st.frozensets(st.integers(0, 300)))
def test_cpu_lists_read_back(cpus):
    assert parse_cpu_list(format_cpu_list(cpus) + "\n") == cpus


def test_cpu_lists_have_the_kernels_form():
    assert format_cpu_list([8, 3, 2, 1, 0, 10, 11]) == "0-3,8,10-11"
    with pytest.raises(ValueError, match="not a CPU list"):
        parse_cpu_list("3-1")


@pytest.mark.parametrize("parse", [parse_size, parse_duration, parse_cpu_list])
@given(text=st.text("0123456789.,- \tkKMGiBsmhd\u212a\u0130\u0131\u017f\u0663", max_size=6))
def test_parsers_give_a_value_or_the_fix(parse, text):
    try:
        assert parse(text) is not None
    except ValueError as error:
        assert "; write it like" in str(error)


def test_a_letter_that_only_folds_to_a_unit_is_refused():
    with pytest.raises(ValueError, match="not a size"):
        parse_size("1M\u0131B")


@given(st.text(st.characters()))
def test_printable_text_has_no_control_characters(text):
    assert printable(text).isprintable()


def test_printable_keeps_letters_and_spells_out_escapes():
    assert printable("größe 大\x1b[2J\n\u202e") == r"größe 大\x1b[2J\n\u202e"


def test_suggestions():
    assert suggest("Densty", ["density", "backend"]) == "did you mean 'density'?"
    assert suggest("zzz", ["density", "backend"]) == "choose from backend, density"
