"""Prometheus's own tool reads the chart's alerts and panels, and each alert fires only when it should."""

import json
import subprocess

import pytest

from tests.support.helm import CHART, render
from tools.devtools.debian import recipe_output

pytestmark = pytest.mark.long

#: For each alert, series of one host: the name and labels, its values when all is well, and when not.
CASES = {
    "SandboxdDown": [("up", "", "1+0", "0+0")],
    "SandboxdFailsRollouts": [
        ("sandboxd_events_total", 'event="creates"', "0+1000", "0+1000"),
        ("sandboxd_events_total", 'event="lost"', "0+5", "0+20"),
    ],
    "SandboxdFull": [("sandboxd_queued", "", "0+0", "3+0")],
    "SandboxdPoolEmpty": [
        ("sandboxd_pool_ready", "", "0+0", "0+0"),
        ("sandboxd_pool_target", "", "0+0", "4+0"),
    ],
    "SandboxdPastTheCliff": [
        ("sandboxd_cause_seconds_total", 'cause="guest"', "0+100", "0+100"),
        ("sandboxd_cause_seconds_total", 'cause="run_queue"', "0+40", "0+60"),
    ],
    "SandboxdProbesOff": [
        ("sandboxd_probes_up", "", "0+0", "0+0"),
        ("sandboxd_probe_failures_total", "", "0+0", "0+1"),
    ],
    "SandboxdBacklog": [("sandboxd_backlog_seconds", "", "2+0", "11+0")],
    "SandboxdStoreNearlyFull": [
        ("sandboxd_store_bytes", 'of="total"', "100+0", "100+0"),
        ("sandboxd_store_bytes", 'of="free"', "6+0", "4+0"),
    ],
    "SandboxdCreatesWaitForBuilds": [
        ("sandboxd_wait_seconds_total", 'cause="admission"', "0+900", "0+0"),
        ("sandboxd_wait_seconds_total", 'cause="pull"', "0+30", "0+90"),
    ],
    "SandboxdBuildsFail": [
        ("sandboxd_build_seconds_count", 'outcome="ready"', "0+20", "0+5"),
        ("sandboxd_build_seconds_count", 'outcome="failed"', "0+1", "0+1"),
    ],
    "SandboxdTemplateFailed": [("sandboxd_template_failed", "", "0+0", "1+0")],
    "SandboxdLeftDraining": [("sandboxd_draining", "", "0+0", "1+0")],
    "SandboxdConfigError": [("sandboxd_config_error", "", "0+0", "1+0")],
    "SandboxdPeerOutOfReach": [
        ("sandboxd_fleet_peers", 'state="up"', "3+0", "2+0"),
        ("sandboxd_fleet_peers", 'state="lost"', "0+0", "1+0"),
    ],
    "SandboxdFleetDnsFails": [("sandboxd_fleet_dns_failing", "", "0+0", "1+0")],
}


@pytest.fixture
def promtool(tmp_path):
    def run(*arguments, **files):
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
        argv = [recipe_output("promtool", "a copy of promtool") / "promtool", *arguments]
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def scenario(alert, series):
    target = 'job="sandboxd-peers", namespace="rl"'
    inputs = [
        {"series": f'{name}{{{target}, host="{host}", {labels}}}', "values": f"{values}x130"}
        for name, labels, well, ill in series
        for host, values in (("well", well), ("ill", ill))
    ]
    firing = {
        "expr": f'count by (host) (ALERTS{{alertname="{alert}", alertstate="firing"}})',
        "eval_time": "125m",
        "exp_samples": [{"labels": '{host="ill"}', "value": 1}],
    }
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}


def test_each_alert_fires_for_the_host_in_trouble_alone(promtool):
    rules = render({"monitoring": {"alerts": True}})["PrometheusRule", "sandboxd"]["spec"]
    assert {rule["alert"] for rule in rules["groups"][0]["rules"]} == CASES.keys()
    promtool("check", "rules", "rules", rules=rules)
    tests = [scenario(alert, series) for alert, series in CASES.items()]
    promtool("test", "rules", "tests", tests={"rule_files": ["rules"], "tests": tests})


def test_the_panels_queries_parse(promtool):
    panels = json.loads((CHART / "dashboard.json").read_text().replace("$__rate_interval", "1m"))["panels"]
    rules = [
        {"record": f"panel{it['id']}:{q['refId']}", "expr": q["expr"]} for it in panels for q in it["targets"]
    ]
    promtool("check", "rules", "rules", rules={"groups": [{"name": "panels", "rules": rules}]})
