"""`why`, `top`, `trace` and /metrics, against a bubblewrap daemon, which has no probes."""

import json
import urllib.request
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from sandboxd.cli.sandboxctl.trace import draw
from sandboxd.cli.sandboxctl.trace_timeline import timeline
from sandboxd.cli.sandboxctl.why import parse_moment
from tests.support.local import SANDBOXES_TOKEN
from tests.support.operations import operation

NOW = datetime(2030, 1, 31, 9, 0)


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("5m", -300),
        ("-1h30m", -5400),
        ("90s ago", -90),
        ("3:15", datetime(2030, 1, 31, 3, 15).timestamp()),
        ("23:00:05", datetime(2030, 1, 30, 23, 0, 5).timestamp()),
        ("2030-01-29 03:15", datetime(2030, 1, 29, 3, 15).timestamp()),
        ("2030-01-01T00:00:00Z", 1893456000),
        ("1893456000", 1893456000),
    ],
)
def test_moments_as_people_write_them(text, moment):
    assert parse_moment(text, NOW) == moment


@given(st.text("0123456789:-T .mhZ+", max_size=22))
def test_any_text_is_a_moment_or_a_clear_error(text):
    try:
        assert isinstance(parse_moment(text, NOW), float)
    except ValueError as error:
        assert "is not a time" in str(error)


def test_histograms_are_drawn_as_runqlat_draws_them():
    assert list(draw([1, 0, 4, 0, 0]))[:-1] == [
        "     usecs               : count     distribution",
        "         0 -> 1          : 1        |**********                              |",
        "         2 -> 3          : 0        |                                        |",
        "         4 -> 7          : 4        |****************************************|",
    ]


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 2), st.floats(0, 2)), min_size=1))
def test_a_timelines_slices_nest_or_follow_each_other(spans):
    operations = [operation({"guest": a, "dispatch": b}, start=start, sandbox="box") for start, a, b in spans]
    slices = [event for event in timeline(operations)["traceEvents"] if event["ph"] == "X"]
    assert sum(event["cat"] == "command" for event in slices) == len(spans)
    ends = [(event["tid"], event["ts"], event["ts"] + event["dur"]) for event in slices]
    assert not any(t == u and a < c < b < d for t, a, b in ends for u, c, d in ends)


def test_the_past_is_explained_after_a_restart(start_daemon, tmp_path):
    daemon = start_daemon()
    with daemon.client() as client, client.create(labels={"step": "\x1b[7"}) as box:
        for _ in range(7):
            box.exec(["sleep", "0"])
        result = box.exec(["sleep", "0.3"])
    assert result.timing_partial
    assert "guest" not in result.timing
    assert sum(result.timing.values()) == pytest.approx(result.duration)
    daemon.restart()

    found = json.loads(daemon.sandboxctl("why", "--label", "step=\x1b[7", "--json").stdout)
    assert found["count"] == 9
    assert found["p99"] >= result.duration
    assert "8 of 9 operations have only partial timing" in daemon.sandboxctl("why", box.id).stdout
    assert daemon.sandboxctl("trace", "--out", tmp_path / "t.json").returncode == 0
    names = [event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]]
    assert names.count("sleep") == 8


def test_commands_that_overlap_are_flagged(local_daemon):
    with local_daemon.client() as client, client.create() as box:
        first = box.start(["sleep", "600"])
        assert box.exec(["true"]).overlapped
        first.kill()
        assert first.wait().overlapped
        assert not box.exec(["true"]).overlapped


def test_top_shows_no_unknown_as_zero(local_daemon):
    with local_daemon.client() as client, client.create(labels={"top": "1"}) as box:
        shown = local_daemon.sandboxctl("top", "--interval", "10ms", "--label", "top=1").stdout
    assert "probes off" in shown
    assert shown.splitlines()[-1].split()[:5] == [box.id, "python", str(box.info.node), "0", "-"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("why --since yesterday-ish", "is not a time"),
        ("why --since 1m --until 5m", "later than"),
        ("why no-such-sandbox", "no operation that matches"),
        ("why -l a=1 -l a=2", "two values"),
        ("top --interval 0", "from 10ms"),
        ("trace", "need the probes"),
        ("trace --since 5m", "--out"),
    ],
)
def test_mistakes_get_one_line(local_daemon, arguments, words):
    done = local_daemon.sandboxctl(*arguments.split())
    assert done.returncode
    assert words in done.stderr
    assert done.stderr.count("\n") == 1


def test_metrics_hold_nothing_that_a_caller_chose(local_daemon):
    with local_daemon.client() as client, client.create(labels={"secret": "hunter2"}) as box:
        box.exec(["hunter2"])
        headers = {"Authorization": f"Bearer {SANDBOXES_TOKEN}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{local_daemon.tcp_url}/metrics", None, headers)
        ) as reply:
            text = reply.read().decode()
    assert "hunter2" not in text
    assert box.id not in text
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert {"admission", "pool", "spawn"} <= {
        s.labels["stage"] for s in families["sandboxd_create_stage_seconds"]
    }
    assert "dispatch" in {sample.labels["cause"] for sample in families["sandboxd_cause_seconds"]}
    assert sum(sample.value for sample in families["sandboxd_leased"]) >= 1
    assert families["sandboxd_probes_up"][0].value == 0
    assert not families["sandboxd_kvm_exits"]
