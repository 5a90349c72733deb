import re
import shlex
import subprocess
import sys
import tomllib
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from sandboxd.cli.labsweep import labsweep
from sandboxd.config.files import load_config
from sandboxd.errors import ConfigError, InvalidRequest
from sandboxd.model.sandbox import MemoryUse
from sandboxd.model.units import GIB, MIB
from sandboxd.sweep.analysis.advice import binding
from sandboxd.sweep.analysis.analyze import analyze
from sandboxd.sweep.analysis.search import next_to_measure
from sandboxd.sweep.plan import Plan, Training, Workload, variants
from sandboxd.sweep.report import dropin
from sandboxd.sweep.report.page import render
from sandboxd.sweep.run.workloads import lineup, workload_tasks
from sandboxd.sweep.run_folder import Ceiling
from tests.support.simulated_hosts import trial

CLIFF = {8: 10, 32: 10, 64: 11, 88: 12, 96: 30, 128: 60}
FLAT = dict.fromkeys(CLIFF, 10)


@pytest.fixture
def analyzed(tmp_path):
    def analyzed(curves, extra="", **training):
        rows = [
            f"{name},{density},{1 + i // density},{ms * 1000 + i % 7},t{i % 5},pass\n"
            for name, curve in curves.items()
            for density, ms in curve.items()
            for i in range(density * 15)
        ]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text("config,density,round,duration_us,task,verdict\n" + "".join(rows) + extra)
        return analyze(path, Training(**training))

    return analyzed


def test_the_recommendation_keeps_a_margin_below_the_cliff(analyzed):
    config = analyzed({"B": CLIFF}).configs["B"]
    assert (config.cliff_density, config.recommended_density) == (96, 64)
    assert analyzed({"B": CLIFF}, margin=0).configs["B"].recommended_density == 88


def test_a_flat_curve_says_that_it_has_no_cliff_and_wins(analyzed):
    findings = analyzed({"B": CLIFF, "E": FLAT})
    config = findings.configs[findings.recommended_config]
    assert (config.cliff_density, config.recommended_density) == (None, 128)
    assert "no cliff from density 8 to 128" in config.reason


def test_a_cheaper_step_past_the_cliff_is_named_and_not_chosen(analyzed):
    config = analyzed({"B": {8: 10, 16: 10, 128: 20}}, host_price=1, objective="tail").configs["B"]
    assert config.recommended_density == 16 and "costs less at 128" in config.reason


def test_dear_gpus_favour_a_lower_density(analyzed):
    assert analyzed({"B": CLIFF}, host_price=1, gpu_price=1000).configs["B"].recommended_density == 32


KNEE = {8: 100, 16: 100, 20: 110, 32: 160, 64: 250, 128: 900}
ORDER = {"batch_size": 512, "group_size": 16, "host_price": 11, "gpu_price": 98}


def test_with_prices_the_least_cost_wins_even_past_the_cliff(analyzed):
    findings = analyzed({"B": KNEE}, **ORDER)
    config = findings.configs["B"]
    assert (config.cliff_density, config.recommended_density, config.recommended().hosts) == (32, 64, 128)
    assert {choice.objective: choice.density for choice in config.choices} == {
        "cost": 64,
        "time": 16,
        "tail": 20,
    }
    cheapest = config.choice("cost")
    assert cheapest.cost_saving.share == pytest.approx(1 - 250 * 1506 / (110 * 4608), abs=0.001)
    assert cheapest.time_saving.share == pytest.approx(1 - 250 / 110, abs=0.001)
    assert dropin.recommended_settings(findings, None)["density"] == 64
    assert "last density measured" not in config.reason
    assert analyzed({"B": KNEE}, **ORDER, objective="time").configs["B"].recommended_density == 16


def test_the_printed_apply_command_writes_what_was_recommended(analyzed):
    source = analyzed({"B": KNEE}).source
    options = [f"--{name.replace('_', '-')}={value}" for name, value in ORDER.items()]
    printed = CliRunner().invoke(labsweep, ["analyze", source, *options]).stdout
    assert "Recommended: density 64" in printed
    command = shlex.split(printed.partition("To use it: sudo labsweep")[2])
    assert (
        tomllib.loads(CliRunner().invoke(labsweep, [*command, "--print", "--fixed"]).stdout)["density"] == 64
    )


def test_a_saving_is_certain_where_repeats_drift_alike(tmp_path):
    rows = (
        f"B,{density},{repeat},{1 + i // density},{us * (1 + repeat)}\n"
        for density, us in ((8, 1000), (64, 2000))
        for repeat in range(3)
        for i in range(128)
    )
    (tmp_path / "a.csv").write_text("config,density,repeat,round,duration_us\n" + "".join(rows))
    config = analyze(tmp_path / "a.csv", Training(host_price=1, cliff_factor=1)).configs["B"]
    assert config.at(64).step_doubt > 2
    assert (
        config.choice("cost").cost_saving.interval[1] - config.choice("cost").cost_saving.interval[0] < 0.001
    )


def test_the_objective_also_picks_among_configs(analyzed):
    curves = {"quick": {8: 10}, "dense": {128: 20}}
    assert analyzed(curves, host_price=1).recommended_config == "dense"
    assert analyzed(curves, host_price=1, objective="time").recommended_config == "quick"


def test_a_contended_lowest_density_and_a_cheapest_last_one_are_named(analyzed):
    assert not any("contended" in caveat for caveat in analyzed({"B": KNEE}, **ORDER).caveats)
    cut = analyzed({"B": {32: 160, 64: 250}}, **ORDER)
    assert any("32, is already contended" in caveat for caveat in cut.caveats)
    assert cut.configs["B"].recommended_density == 64 and "last density measured" in cut.configs["B"].reason


@pytest.mark.parametrize(("wait", "contended"), [(50, False), (600, True)])
def test_measured_waits_for_a_cpu_decide_what_is_contended(tmp_path, wait, contended):
    rows = f"B,4,1,1000,{wait}\nB,8,1,2000,1000\n"
    (tmp_path / "a.csv").write_text("config,density,round,duration_us,run_queue_us\n" + rows)
    assert bool(analyze(tmp_path / "a.csv", Training()).configs["B"].contended) == contended


@pytest.mark.parametrize("objective", ["cost", "time", "tail"])
def test_too_few_samples_recommend_nothing_and_say_how_many_are_needed(analyzed, objective):
    findings = analyzed({"B": {1: 10, 2: 10}}, host_price=1, objective=objective)
    assert findings.recommended_config is None
    with pytest.raises(InvalidRequest, match="only 30 of the 100 samples needed"):
        dropin.recommended_settings(findings, None)


def test_few_samples_can_still_rule_a_density_out(analyzed):
    assert analyzed({"B": {1: 10, 8: 10}}, host_price=1).configs["B"].recommended_density == 8


def test_the_search_goes_past_the_cliff_and_the_grid_while_cost_falls(analyzed):
    def search(milliseconds, most, **training):
        grid, curve = [8, 16, 32, 64], {}
        density = grid[0]
        while density:
            curve[density] = milliseconds(density)
            found = analyzed({"B": curve}, **{**training, "batch_size": 64, "gpu_price": 0})
            density = next_to_measure(found.configs["B"], grid, most, found.training)
        return sorted(curve), found.configs["B"].recommended_density

    def slow_rise(density):
        return 10 if density < 32 else 16 if density < 200 else 100

    assert search(slow_rise, 1000) == ([8, 16, 32], 16)
    assert search(slow_rise, 1000, **ORDER) == ([8, 16, 32, 64, 96, 144, 216], 144)
    assert search(slow_rise, 100, **ORDER) == ([8, 16, 32, 64, 96, 100], 96)


@pytest.mark.parametrize("seed", [2, 10])
def test_the_advice_holds_as_real_steps_on_a_simulated_host(seed, tmp_path):
    assert trial(seed, tmp_path)["excess"] <= 0.05


@pytest.mark.parametrize(
    ("verdict", "field"), [("timeout", "changed_verdicts"), ("error:sandbox_lost", "errors")]
)
def test_one_bad_rollout_rules_out_its_density_and_all_above(analyzed, verdict, field):
    findings = analyzed({"B": FLAT}, f"B,64,1,10000,t1,{verdict}\n")
    config = findings.configs["B"]
    assert [getattr(cell, field) for cell in config.cells] == [0, 0, 1, 0, 0, 0]
    assert config.recommended_density == 32 and max(choice.density for choice in config.choices) == 32
    assert "1, at density 64" in findings.caveats[0]


def test_a_flaky_task_rules_out_every_density_and_is_named(analyzed):
    findings = analyzed({"B": FLAT}, "B,8,1,10000,t3,fail\n")
    assert findings.configs["B"].recommended_density is None
    assert any("those of 't3'." in caveat for caveat in findings.caveats)


def test_a_task_that_always_fails_changes_nothing(analyzed):
    extra = "".join(f"B,{density},1,10000,bad,fail\n" for density in FLAT)
    assert analyzed({"B": FLAT}, extra).configs["B"].recommended_density == 128


def test_quick_failures_do_not_make_a_cell_look_fast(analyzed):
    findings = analyzed({}, "B,1,1,5000,t,pass\nB,1,2,1,t,error:x\nB,1,3,1,t,error:x\n")
    (cell,) = findings.configs["B"].cells
    assert (cell.samples, cell.p50_ms, cell.few_samples) == (3, 5, True)
    with pytest.raises(InvalidRequest, match="rollouts fail at 1"):
        dropin.recommended_settings(findings, None)


def test_what_binds(analyzed):
    cells = analyzed({"B": CLIFF}).configs["B"].cells
    cells[0].working_memory = MemoryUse(pss=0, private=100 * MIB)
    assert binding(cells, 96, None, 100 * GIB)[0] == "cpu"
    assert binding(cells, 96, None, 10 * GIB)[0] == "memory"
    assert binding(cells, None, None, 100 * GIB)[0] is None
    assert binding(cells, None, Ceiling(density=130, bound_by="memory"), 100 * GIB)[0] == "memory"
    assert binding(cells, None, Ceiling(density=130, bound_by="seats"), 100 * GIB)[0] == "cpu"
    cells[4].tail_causes_ms = {"run_queue": 3, "page_fault": 15}
    assert binding(cells, 96, None, 100 * GIB)[0] == "memory"


def test_the_report_stands_alone_and_keeps_names_as_text(analyzed):
    name = "<script src=//x></script>"
    page = render([analyzed({name: CLIFF, "B": {8: 0}}), analyzed({"B": FLAT})])
    tags, words = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = words.append
    parser.feed(page)
    assert not {"script", "link", "src", "href"} & set(tags) and not re.search(r"url\(|\bnan\b|\binf\b", page)
    assert any(name in word for word in words)
    page = render([analyzed({"B": CLIFF, "E": {8: 10}})])
    assert "density 64, 2 hosts" in page and "host time against tail" in page
    assert page.index("Recommended: density 64 with B") < page.index(">cliff<") < page.index("Side by side")


def test_hosts_that_a_step_cannot_use_are_named(analyzed):
    step = {"batch_size": 2, "group_size": 4}
    assert "leaves 3 hosts idle" in render([analyzed({"B": FLAT}, hosts=11, **step)])
    assert "more hosts than rollouts" not in render([analyzed({"B": FLAT}, hosts=8, **step)])


def test_a_drop_in_is_written_only_if_it_will_hold(analyzed, tmp_path):
    config = tmp_path / "sandboxd.toml"
    config.write_text('placement = "shared"\n[templates."a.b"]\nrootfs = "/a.tar"\n')
    findings = analyzed({"B": CLIFF})
    settings = {**dropin.recommended_settings(findings, None), "templates.a.b.memory": 512 * MIB}
    with dropin.installed(config, dropin.drop_in(findings, settings), settings) as path:
        loaded = load_config(config)
    assert (loaded.density, loaded.placement, loaded.templates["a.b"].memory) == (64, "core", 512 * MIB)

    with pytest.raises(ConfigError, match="nothing was applied"), dropin.installed(config, "density = 5", {}):
        raise ConfigError("the daemon refuses it")
    (path.parent / "90-mine.toml").write_text("density = 3")
    for text, message in (("density = 5", "also sets density"), ("templates.other.vcpus = 2", "no rootfs")):
        with pytest.raises(ConfigError, match=message), dropin.installed(config, text, {"density": 5}):
            pass
    assert tomllib.loads(path.read_text())["density"] == 64


def test_each_repeat_has_every_cell_in_an_order_of_the_seed():
    configs = tuple(variants(["b", "shared"], {"memory": [256 * MIB, GIB]}, "python"))
    assert (configs[1].name, configs[1].settings) == (
        "B memory=1GiB",
        {"placement": "core", "templates.python.memory": GIB},
    )
    cells = [(config, density) for config in configs for density in (1, 2)]
    order, again, other = (
        Plan(variants=configs, densities=(1, 2), seed=s).in_order(cells) for s in (1, 1, 2)
    )
    assert order == again != other
    assert len({(config.name, density, repeat) for config, density, repeat in order}) == len(order) == 24
    assert [cell[:2] for cell in order[:8]] != [cell[:2] for cell in order[8:16]]


@pytest.mark.parametrize("kind", ["compute", "chase"])
def test_built_in_workloads_know_their_answers(kind):
    workload = Workload(kind=kind, iterations=1234, working_set=100_000, think=2)
    tasks = lineup(Plan(variants=(), densities=(1,), workload=workload), workload_tasks(workload), 0)
    (turn,) = tasks[0].turns
    assert (
        subprocess.check_output([sys.executable, *turn.command[1:]], text=True).strip() == turn.expect_stdout
    )
    assert sum(task.turns[0].think for task in tasks) / len(tasks) == pytest.approx(2, rel=0.1)
