"""The release's daemon and labsweep write their files, and today's take them over."""

import json
import signal
import subprocess
from types import SimpleNamespace

import e2b
import pytest
import requests

from sandboxd import InvalidRequest, SandboxNotFound
from tests.release.release import TODAY, ReleaseDaemon, call, cut_to, output_of, release, send
from tests.support.fleet import tiny_root
from tests.support.fronts import point_clients_at
from tests.support.ports import check_websocket, start_web_server
from tests.support.waiting import wait_for

WAITS = "wc -c; echo x >>once; until test -e go; do sleep 0.1; done; echo $E"
ANSWERED = {"id": "answered", "command": "echo x >>once; echo said"}
CREATE = {"labels": {"a": "é"}, "env": {"E": "1"}, "ttl": 600, "idempotency_key": "first"}
RECIPE = {
    "vcpus": 2,
    "memory": 192 << 20,
    "disk": 64 << 20,
    "env": {"A": "é"},
    "workdir": "/srv",
    "pool": 0,
}
# Bubblewrap saves no sandbox, so the release's classes write these. test_package.py restores real ones.
WRITE_SAVED = """
import msgspec, pathlib, sys
from sandboxd.engine.records import Record
from sandboxd.engine.saved import VERSION, Saved
lease, changes = Record(sys.argv[1]).read()
info = msgspec.structs.replace(lease.info, id="sb-0123456789abcdef", state="paused")
kept = {"info": info, "env": lease.env, "recipe": lease.recipe, "commands": changes}
saved = Saved(version=VERSION, saved_at=1.0, seconds=0.5, needs={"backend": "firecracker"}, **kept)
for name in ("checkpoints/saved", f"paused/{info.id}"):
    (folder := pathlib.Path(sys.argv[2], name)).mkdir(parents=True)
    (folder / "saved.json").write_bytes(msgspec.json.encode(saved))
"""


def upload(daemon, word):
    return call(daemon, "POST", "/v1/roots", data=tiny_root(word)[0])["digest"]


def interrupt_a_sweep(daemon, folder):
    (folder / "tasks.jsonl").write_text('{"command": "true", "think": 0.1}')
    plan = ("--densities=1,2,3", "--tasks=tasks.jsonl", "--samples=2", "--rounds=1", "--repeats=1")
    argv = ("env", "--default-signal", *release().program("labsweep"), "run", *plan, "--out=run")
    manifest = folder / "run/run.json"
    with subprocess.Popen(argv, env=daemon.env, cwd=folder) as sweep:
        wait_for(lambda: sweep.poll() or (manifest.exists() and json.loads(manifest.read_text())["passes"]))
        sweep.send_signal(signal.SIGINT)


def store_templates(daemon):
    call(daemon, "PUT", "/v1/templates/built", {"rootfs": upload(daemon, b"built"), **RECIPE})
    wait_for(lambda: call(daemon, "GET", "/v1/templates/built")["state"] == "ready")
    steps = ["true", {"run": ["true"], "user": "root"}, {"copy": upload(daemon, b"copied")}]
    cold = {"rootfs": upload(daemon, b"cold"), "pool": 0}
    unbuilt = {"image": "registry.example/a:1", "digest": f"sha256:{'0' * 64}", "setup": steps, "pool": 0}
    call(daemon, "POST", "/v1/templates", {"templates": {"cold": cold, "unbuilt": unbuilt}})
    return {it["name"]: it["recipe"] for it in call(daemon, "GET", "/v1/templates")["templates"]}


def leave_a_lease(daemon):
    path = f"/v1/sandboxes/{call(daemon, 'POST', '/v1/sandboxes', CREATE)['id']}"
    call(daemon, "POST", f"{path}/exec", {"id": "forgotten", "command": "echo x >>once"})
    for _ in range(40):
        call(daemon, "POST", f"{path}/exec", {"command": ["true"]})
    call(daemon, "POST", f"{path}/exec", ANSWERED)
    # 300,000 bytes, which the daemon sends in pieces.
    call(daemon, "POST", f"{path}/commands", {"id": "running", "command": WAITS, "stdin": "AAAA" * 100_000})
    call(daemon, "POST", f"{path}/exec", {"id": "late", "command": ["sleep", "600"], "timeout": 0.05})
    wait_for(lambda: send(daemon, "GET", f"{path}/files?path=once").text == "x\n" * 3)
    return call(daemon, "POST", f"{path}/renew", {"ttl": 3000})


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Today's daemon under the release's holder, with what the release's daemon said before it stopped."""
    with ReleaseDaemon("pool.size = 1") as daemon:
        then = SimpleNamespace(daemon=daemon, sweep=tmp_path_factory.mktemp("sweep"), pids=daemon.pids())
        interrupt_a_sweep(daemon, then.sweep)
        then.recipes = store_templates(daemon)
        then.spare_upload = upload(daemon, b"spare")
        then.expired = call(daemon, "POST", "/v1/sandboxes", {"ttl": 0.01})["id"]
        wait_for(lambda: not call(daemon, "GET", "/v1/sandboxes")["sandboxes"])
        then.lease = leave_a_lease(daemon)
        then.to_ruin = call(daemon, "POST", "/v1/sandboxes", {"ttl": 3000})["id"]
        then.history = call(daemon, "GET", "/v1/operations")["operations"]
        record = daemon.folder / "run/leases" / then.lease["id"]
        output_of(*release().python, "-c", WRITE_SAVED, record, daemon.store)
        daemon.upgrade()
        yield then


def test_a_lease_and_its_commands_go_on_under_the_same_holder(upgraded):
    daemon, lease = upgraded.daemon, upgraded.lease
    path = f"/v1/sandboxes/{lease['id']}"
    assert daemon.pids()[0] != upgraded.pids[0] and daemon.pids()[1] == upgraded.pids[1]
    expires_at = pytest.approx(lease["expires_at"], abs=1)
    assert cut_to(lease, call(daemon, "GET", path)) == lease | {"expires_at": expires_at}
    assert call(daemon, "POST", "/v1/sandboxes", CREATE)["id"] == lease["id"], "a resent create is no new one"
    assert call(daemon, "POST", f"{path}/exec", ANSWERED)["exit_code"] == 0
    again = send(daemon, "POST", f"{path}/exec", json={"id": "forgotten", "command": "echo x >>once"})
    assert again.json()["code"] == "conflict"
    with daemon.client() as client, client.get(lease["id"]) as box:
        assert box.command("late").wait().timed_out
        box.write("go", b"")
        assert box.command("running").wait().stdout == b"300000\n1\n"
        assert box.exec("cat once; echo $E").stdout == b"x\nx\nx\n1\n"
        with pytest.raises(SandboxNotFound, match="expired"):
            client.get(upgraded.expired)
        assert client.run("echo new").stdout == b"new\n"


def test_a_sandbox_of_the_release_has_ports_file_calls_and_metrics(upgraded, monkeypatch):
    point_clients_at(upgraded.daemon, monkeypatch)
    sandbox = e2b.Sandbox.connect(upgraded.to_ruin)
    with upgraded.daemon.client() as client:
        start_web_server(client.get(upgraded.to_ruin))
    check_websocket(f"http://{sandbox.get_host(8000)}")
    assert requests.get(f"http://{sandbox.get_host(8001)}").json()["code"] == "port_closed"
    assert sandbox.files.make_dir("/tmp/d") and not sandbox.files.make_dir("/tmp/d")
    watcher = sandbox.files.watch_dir("/tmp/d")
    sandbox.files.write("/tmp/d/a", "1")
    assert {event.name for event in watcher.get_new_events()} == {"a"}
    watcher.stop()
    assert [it.size for it in sandbox.files.list("/tmp/d")] == [1] and sandbox.get_metrics()[0].mem_used


def test_code_that_ruins_a_sandbox_of_the_release_still_gets_results(upgraded):
    with upgraded.daemon.client() as client, client.get(upgraded.to_ruin) as box:
        assert box.exec("rm -r /workspace").ok
        for result in (box.exec(["true"]), box.start(["cat"], stdin=bytes(300_000)).wait()):
            assert not result.ok and b"/workspace" in result.stderr
        with pytest.raises(InvalidRequest, match="/nowhere"):
            box.exec(["true"], cwd="/nowhere")


def test_recipes_and_uploads_are_whole(upgraded):
    daemon = upgraded.daemon
    recipes = {it["name"]: it["recipe"] for it in call(daemon, "GET", "/v1/templates")["templates"]}
    assert recipes.keys() == {"python", "built", "cold", "unbuilt"}
    assert cut_to(upgraded.recipes, recipes) == upgraded.recipes
    call(daemon, "PUT", "/v1/templates/spare", {"rootfs": upgraded.spare_upload, "pool": 0})
    with daemon.client() as client:
        for name in ("built", "cold", "spare"):
            with client.create(name) as box:
                assert box.read("/word") == name.encode()


def test_checkpoints_and_paused_sandboxes_are_found(upgraded):
    with upgraded.daemon.client() as client:
        (checkpoint,) = client.checkpoints()
        paused = client.get("sb-0123456789abcdef")
    assert (checkpoint.name, checkpoint.sandbox) == ("saved", paused.id)
    assert (paused.info.state, paused.labels) == ("paused", CREATE["labels"])


def test_the_history_is_whole(upgraded):
    then = {(it["sandbox"], it["start"]): it for it in upgraded.history}
    now = {
        (it["sandbox"], it["start"]): it
        for it in call(upgraded.daemon, "GET", "/v1/operations")["operations"]
    }
    assert len(then) > 40 and cut_to(then, now) == then


def test_a_sweep_folder_is_analysed_resumed_and_reported(upgraded):
    def labsweep(version, *arguments):
        return output_of(
            *version.program("labsweep"), *arguments, env=upgraded.daemon.env, cwd=upgraded.sweep
        )

    def facts(findings):
        """What was planned and measured. The advice that is drawn from it may improve."""
        measured = ("density", "samples", "p50_ms", "p99_ms", "mean_ms", "errors", "timeouts")
        cells = [{name: cell[name] for name in measured} for cell in findings["configs"]["shared"]["cells"]]
        return {"cells": cells, **{name: findings[name] for name in ("plan", "provenance", "training")}}

    then, now = (facts(json.loads(labsweep(it, "analyze", "run", "--json"))) for it in (release(), TODAY))
    assert then["cells"] and cut_to(then, now) == then
    resumed = facts(json.loads(labsweep(TODAY, "run", "--resume=run", "--force", "--json")))
    assert [cell["density"] for cell in resumed["cells"]] == [1, 2, 3]
    assert all(cell in resumed["cells"] for cell in then["cells"])
    assert "<svg" in (upgraded.sweep / "run/report.html").read_text()


def test_the_fleet_file_keeps_each_version_and_removal():
    def changes():
        return {it["name"]: it for it in call(daemon, "GET", "/v1/peer/recipes")["changes"]}

    daemon = ReleaseDaemon()
    daemon.write_drop_in(f'templates.python.enabled = false\nfleet.peers = ["{daemon.tcp_url}"]')
    try:
        daemon.start(wait_for_template=False)
        recipe = {"rootfs": upload(daemon, b"word"), "pool": 0}
        call(daemon, "POST", "/v1/templates", {"templates": {"kept": recipe, "removed": recipe}})
        call(daemon, "DELETE", "/v1/templates/removed")
        then = changes()
        assert then["kept"]["recipe"] and then["removed"]["recipe"] is None
        daemon.upgrade(wait_for_template=False)
        # A new mark would make this host's copy win over a later change elsewhere.
        assert cut_to(then, changes()) == then
    finally:
        assert "Traceback" not in daemon.close()
