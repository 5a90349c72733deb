"""The Helm chart lints, and renders what the pod and the daemon can read."""

import json
import re
import urllib.request
from pathlib import Path

import pytest
from click.testing import CliRunner

from sandboxd.cli.labsweep import labsweep
from sandboxd.cli.pod import pod
from sandboxd.config import load_config
from sandboxd.engine.metrics import exposition
from sandboxd.fleet.metrics import fleet_metrics
from sandboxd.fleet.peers import Peers
from sandboxd.pod.settings import Facts, drop_ins
from sandboxd.pod.share import Share
from sandboxd.sweep.report import dropin
from sandboxd.version import __version__
from tests.support.helm import CHART, helm, render
from tests.support.local import ADMIN_TOKEN, CHECKOUT

EVERYTHING = {
    "config": {
        "density": 96,
        "host": {"first_uid": 1800000000},
        "templates": {"go1.22": {"image": "golang:1.22"}},
    },
    "firecracker": {"version": "1.12.1", "from": "https://mirror.example/a b", "sha256": "1" * 64},
    "tokens": {"existingSecret": "123"},
    "tls": {"secretName": "tls"},
    "registrySecret": "auth",
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "p"}},
    "env": {"HTTPS_PROXY": "http://proxy.example:3128", "NUMBER": 1},
}


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


def daemons_config(manifests, folder):
    """As the pod writes it, from the ConfigMap."""
    for name in ("chart", "tokens", "conf.d"):
        (folder / name).mkdir()
    (folder / "chart/config.json").write_text(manifests["ConfigMap", "sandboxd"]["data"]["config.json"])
    (folder / "tokens/admin").write_text(ADMIN_TOKEN + "\n")
    facts = Facts("metal-1", Share("2-7", 1 << 34, 0.5), Path("/guest"), Path("/firecracker"))
    for name, text in drop_ins(facts, folder).items():
        (folder / "conf.d" / name).write_text(text)
    (folder / "sandboxd.toml").write_text((CHECKOUT / "sandboxd.toml").read_text())
    return load_config(folder / "sandboxd.toml")


@pytest.mark.parametrize("values", [None, EVERYTHING])
def test_it_lints(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


def test_by_default_it_runs_this_version_and_needs_no_operator():
    manifests = render()
    (container,) = manifests["DaemonSet", "sandboxd"]["spec"]["template"]["spec"]["containers"]
    assert container["image"].endswith(f":{__version__}")
    assert not any("coreos" in each["apiVersion"] for each in manifests.values())
    assert len(set(manifests["Secret", "sandboxd-tokens"]["data"].values())) == 3


def test_the_values_reach_the_daemon(everything, tmp_path):
    config = daemons_config(everything, tmp_path)
    assert (config.density, config.host.first_uid, config.host.memory_overcommit) == (96, 1800000000, 0.75)
    assert config.templates.keys() == {"python", "go1.22"} and config.api.tokens.admin == ADMIN_TOKEN
    assert (config.fleet.node, config.fleet.dns) == ("metal-1", "sandboxd-peers.rl.svc.cluster.local")
    assert everything["Service", "sandboxd-peers"]["spec"]["clusterIP"] == "None"

    spec = everything["DaemonSet", "sandboxd"]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    mounted = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert mounted.keys() == {volume["name"] for volume in spec["volumes"]}
    assert str(config.api.tls_cert.parent) == mounted["tls"]
    assert container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    assert ("Secret", "sandboxd-tokens") not in everything


@pytest.mark.parametrize("workload", [("DaemonSet", "sandboxd"), ("Job", "sandboxd-uninstall")])
def test_the_entry_point_takes_the_arguments(everything, workload, monkeypatch):
    (container,) = everything[workload]["spec"]["template"]["spec"]["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "metal-1"))
    name, *arguments = container["args"]
    assert all(pod.commands[name].make_context(name, arguments).params.values())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"nodeselector": {}}, "nodeselector"),
        ({"storePath": "/"}, "storePath"),
        ({"config": {"store": "/x"}}, "storePath"),
    ],
)
def test_bad_values_are_named(values, cause):
    with pytest.raises(AssertionError, match=cause):
        render(values)


def test_alerts_and_panels_ask_for_metrics_that_exist(everything, local_daemon):
    request = urllib.request.Request(
        f"{local_daemon.tcp_url}/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        metrics = response.read().decode()
    metrics += exposition(fleet_metrics(Peers(load_config(local_daemon.config), None, "one"))).decode()
    rules = everything["PrometheusRule", "sandboxd"]["spec"]["groups"][0]["rules"]
    panels = json.loads(everything["ConfigMap", "sandboxd-dashboard"]["data"]["sandboxd.json"])["panels"]
    asked = " ".join(query["expr"] for query in rules + [t for panel in panels for t in panel["targets"]])
    names = {re.sub("_(bucket|count)$", "", name) for name in re.findall(r"sandboxd_\w+", asked)}
    assert len(names) > 10 and names <= set(re.findall(r"# TYPE (\w+)", metrics))
    for events in re.findall(r'event=~?"([^"]+)"', asked):
        assert all(f'event="{event}"' in metrics for event in events.split("|"))


def test_labsweeps_values_reach_the_daemon(tmp_path, monkeypatch):
    rows = (f"A,{density},{n},{10_000 + n}\n" for density in (4, 8) for n in range(1, 200))
    (samples := tmp_path / "samples.csv").write_text("config,density,round,duration_us\n" + "".join(rows))
    recommend = dropin.recommended_settings
    more = {
        "placement": "core",
        "pool.size": 3,
        "templates.python.vcpus": 2,
        "templates.python.memory": 1 << 30,
    }
    monkeypatch.setattr(dropin, "recommended_settings", lambda *given: recommend(*given) | more)
    printed = CliRunner().invoke(labsweep, ["apply", str(samples), "--helm"], catch_exceptions=False).stdout

    config = daemons_config(render(printed), tmp_path)
    python = config.templates["python"]
    assert (config.density, config.placement, config.pool.size) == (8, "core", 3)
    assert (python.vcpus, python.memory) == (2, 1 << 30)
