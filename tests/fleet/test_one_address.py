"""Three daemons behind any one of their addresses. test_rollouts.py has the full size."""

import itertools
import json
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import e2b
import msgspec
import pytest
import requests
from docker.errors import APIError

from sandboxd import (
    CheckpointNotFound,
    Conflict,
    HostOverloaded,
    InvalidRequest,
    LimitExceeded,
    NodeLost,
    Recipe,
    SandboxNotFound,
    TemplateError,
    TemplateNotFound,
)
from sandboxd.api.docker.record import sandbox_id_in
from sandboxd.model.ids import new_sandbox_id, node_tag
from tests.support.docker import Docker
from tests.support.fleet import Balancer, Fleet, tiny_root
from tests.support.fronts import point_clients_at
from tests.support.images import Image, marked, write_layout
from tests.support.local import ADMIN_TOKEN, RUN_CODE_TOKEN, SANDBOXES_TOKEN
from tests.support.ports import check_http, check_websocket, start_web_server
from tests.support.registry import Registry
from tests.support.waiting import wait_for

DENSITIES = (2, 3, 4)
LONG = pytest.mark.long


@pytest.fixture(scope="module")
def fleet(local_daemon):
    with Fleet(local_daemon, DENSITIES, 'fleet.lost_after = "2m"') as fleet:
        yield fleet.start()


@pytest.fixture
def client(fleet):
    with fleet.nodes[0].over_tcp(SANDBOXES_TOKEN) as client:
        yield client
        for box in client.list():
            box.destroy()


@pytest.fixture
def admins(fleet):
    with ExitStack() as stack:
        yield [stack.enter_context(node.over_tcp()) for node in fleet.nodes]


def on(node, client, **options):
    """A sandbox of that node, as `client` sees it."""
    with node.client(local=True) as direct:
        return client.get(direct.create("python", **options).id)


def http(node, method, path, token=SANDBOXES_TOKEN, headers=None, **options):
    headers = {"Authorization": f"Bearer {token}", **(headers or {})}
    return requests.request(method, node.tcp_url + path, headers=headers, **options)


def test_one_address_fills_every_node_and_a_waiter_takes_room_anywhere(fleet, client):
    with ThreadPoolExecutor(9) as threads:
        boxes = list(threads.map(lambda _: client.create("python", labels={"a": "b"}), range(9)))
        assert [sum(node.owns(box.id) for box in boxes) for node in fleet.nodes] == list(DENSITIES)
        assert {box.id for box in client.list({"a": "b"})} == {box.id for box in boxes}
        with pytest.raises(HostOverloaded, match="no room"):
            client.create("python", timeout=0)

        waiter = threads.submit(client.create, "python")
        queueing = wait_for(lambda: [it.name for it in client.fleet_status().members if it.status.queued])
        freed = next(box for box in boxes if fleet.owner(box.id).name not in queueing)
        freed.destroy()
        assert fleet.owner(waiter.result().id) is fleet.owner(freed.id)
    assert set(client.destroy_all({"a": "b"})) == {box.id for box in boxes} - {freed.id}
    assert [box.id for box in client.list()] == [waiter.result().id]


def test_a_waiter_that_has_used_up_its_quick_moves_is_still_handed_back(fleet, client):
    full = fleet.nodes[0]
    for _ in range(DENSITIES[0]):
        on(full, client)
    offer = {"request": {"timeout": 60}, "count": 1, "wait": True, "movable": False, "movable_after": 0.2}
    answer = http(full, "POST", "/v1/peer/offers", ADMIN_TOKEN, json=offer).json()
    assert answer["instead"] in ("node-1", "node-2")


def test_groups_stay_together(fleet, client, admins):
    for key in ("a", "b"):
        boxes = [it.create("python", group=key) for it in admins[1:]]
        assert len({fleet.owner(box.id) for box in boxes}) == 1
        for box in boxes:
            box.destroy()
    assert all(fleet.nodes[2].owns(box.id) for box in client.create_group("python", 4, group="a"))
    with pytest.raises(LimitExceeded):
        client.create_group("python", 5)


def test_a_repeated_create_finds_its_sandbox_through_any_node(fleet, client):
    body = {"idempotency_key": "once"}
    ids = {http(node, "POST", "/v1/sandboxes", json=body).json()["id"] for node in fleet.nodes * 2}
    assert ids == {box.id for box in client.list()} and len(ids) == 1


def test_calls_and_streams_reach_the_owner(fleet, client):
    box, data = on(fleet.nodes[1], client), random.Random(1).randbytes(3 << 20)
    box.write("a b%2F?", [data[:5], data[5:]])
    box.write("whole", data)
    assert b"".join(box.read_chunks("a b%2F?")) == box.read("whole") == data
    job = box.start(["cat"], keep_stdin=True)
    job.write_stdin("hello", close=True)
    assert b"".join(piece.stdout for piece in job.output()) == b"hello"
    assert wait_for(lambda: client.why(sandbox=box.id).count)
    with pytest.raises(requests.ReadTimeout):
        http(
            fleet.nodes[0],
            "POST",
            f"/v1/sandboxes/{box.id}/exec",
            json={"command": "sleep 7007"},
            timeout=0.3,
        )
    wait_for(lambda: not box.exec(["pgrep", "-f", "sleep 7007"]).ok, "hanging up to kill it")
    box.destroy()
    with pytest.raises(SandboxNotFound, match="destroyed"):
        box.exec(["true"])
    with pytest.raises(CheckpointNotFound):
        client.create(checkpoint="none")


def test_a_server_is_reached_through_another_host_whatever_status_it_gives(fleet, client):
    box = on(fleet.nodes[1], client)
    start_web_server(box)
    check_http(box.url(8000))
    check_websocket(box.url(8000))
    own = {"Sandboxd-Authorization": "Own 1"}
    reply = http(fleet.nodes[0], "GET", f"/v1/sandboxes/{box.id}/ports/8000/", headers=own)
    assert reply.json()["headers"]["Authorization"] == "Own 1"
    assert ADMIN_TOKEN not in reply.text and SANDBOXES_TOKEN not in reply.text
    with box.forward(8000) as tunnel:
        check_websocket(f"http://{tunnel.host}:{tunnel.port}")
    assert set(fleet.nodes[0].sees().values()) == {"up"}


def test_only_an_authorised_call_is_passed_on_and_only_once_to_a_known_node(fleet, client, local_daemon):
    entry, path = fleet.nodes[0], f"/v1/sandboxes/{on(fleet.nodes[1], client).id}"
    assert http(entry, "GET", path).status_code == 200
    assert http(entry, "GET", path, "wrong").status_code == 401
    assert http(entry, "GET", "/v1/peer/report").status_code == 403
    assert http(entry, "GET", path, headers={"Sandboxd-Node": node_tag(entry.name)}).status_code == 404
    assert http(entry, "GET", path, headers={"Sandboxd-Node": node_tag("node-2")}).status_code == 421
    with pytest.raises(NodeLost, match="no host"):
        client.get(new_sandbox_id(node_tag("a stranger")))
    with pytest.raises(SandboxNotFound):
        client.get("sb-0123")
    assert http(local_daemon, "GET", "/v1/peer/report", ADMIN_TOKEN).status_code == 404
    with local_daemon.client() as alone, pytest.raises(Conflict, match="no fleet"):
        alone.fleet_status()


def built_on(fleet, name):
    notes = {node: node.store.glob("images/*/note.json") for node in fleet.nodes}
    return [
        node for node in notes if any(json.loads(it.read_text())["template"] == name for it in notes[node])
    ]


def word(client, template):
    with client.create(template) as box:
        return box.read("/word")


def test_a_recipe_reaches_every_node_and_is_built_on_one(fleet, admins):
    first, second, third = admins
    second.build_template("tiny", Recipe(rootfs=first.upload_root(tiny_root(b"one"))))
    assert [word(it, "tiny") for it in admins] == [b"one"] * 3
    assert len(built_on(fleet, "tiny")) == 1
    assert [it.state for it in third.templates() if it.name == "tiny"] == ["ready"]

    third.import_templates({"tiny": Recipe(rootfs=first.upload_root(tiny_root(b"two")))})
    for node in fleet.nodes:
        wait_for((node.store / "recipes/tiny.json").exists)
    assert [word(it, "tiny") for it in admins] == [b"two"] * 3

    with pytest.raises(TemplateError):
        first.build_template("tiny", Recipe(rootfs=first.upload_root([b"no archive"])))
    assert [word(it, "tiny") for it in admins] == [b"two"] * 3
    second.remove_template("tiny")
    for it in admins:
        with pytest.raises(TemplateNotFound):
            it.create("tiny")


def test_containers_are_spread_and_reached_from_any_host(fleet):
    data = random.Random(1).randbytes(400_000)
    with Docker(fleet.nodes[0].docker_host) as first, Docker(fleet.nodes[1].docker_host) as second:
        # More than the first host has room for.
        ids = [first("run", "-d", "--name", f"task-{n}", "python", "sleep", "600") for n in range(3)]
        assert sorted(second("ps", "--quiet", "--no-trunc").split()) == sorted(ids)
        for number, long_id in enumerate(ids):
            assert "already in use" in second.fails("create", "--name", f"task-{number}", "python", "true")
            done = second.run("exec", "-i", f"task-{number}", "sh", "-c", "cat; exit 3", stdin=data)
            assert (done.returncode, done.stdout == data) == (3, True)
            it = first.py.containers.get(long_id[:12])
            it.exec_run("touch /tmp/made", detach=True)
            assert it.exec_run("sh -c 'until ls /tmp/made 2>&-; do :; done'") == (0, b"/tmp/made\n")
            assert b"made" in b"".join(it.get_archive("/tmp")[0])
        second("rm", "--force", *ids)
        for clients in (first, second, first):
            done = clients.run("run", "--rm", "-i", "python", "sh", "-c", "cat; exit 4", stdin=data)
            assert (done.returncode, done.stdout == data) == (4, True)
        assert first("ps", "--all", "--quiet") == ""


@LONG
def test_an_exec_whose_output_is_cut_between_hosts_has_no_result(fleet):
    with Docker(fleet.nodes[0].docker_host) as first:
        ids = [first("run", "-d", "python", "sleep", "600") for _ in range(3)]
        try:
            far, owner = next(
                (it, node) for it in ids if (node := fleet.owner(sandbox_id_in(it))) != fleet.nodes[0]
            )
            exec_id = first.py.api.exec_create(far, "sh -c 'echo begun; sleep 600'")
            stream = first.py.api.exec_start(exec_id, stream=True)
            assert next(stream) == b"begun\n"
            owner.crash()
            assert b"cut off" in b"".join(stream)
            with pytest.raises(APIError, match="cut off between two hosts"):
                first.py.api.exec_inspect(exec_id)
        finally:
            first("rm", "--force", *ids)


def test_an_image_that_one_host_built_is_every_hosts(fleet, admins):
    with Docker(fleet.nodes[0].docker_host) as first, Docker(fleet.nodes[1].docker_host) as second:
        image = first("build", "-q", "-t", "made", "-", stdin=b"FROM python\nRUN echo $HOSTNAME >/where")
        assert second("images", "--quiet", "--no-trunc", "made") == image
        said = set()
        for node in fleet.nodes:
            with node.client(local=True) as direct:
                said.add(direct.run("cat /where", template=f"docker.{image[7:]}").stdout.decode().strip())
        assert len(said) == 1 and fleet.nodes[0].owns(said.pop())  # the step ran once
        second("rmi", "made")
        assert first("images", "--quiet") == ""
        assert [it.name for it in admins[2].templates() if it.name.startswith(("docker.", "draft"))] == []


def test_an_image_goes_to_the_host_that_has_it_or_its_layers(fleet, client, admins):
    stocked = fleet.nodes[1]  # the home of none of these names
    with Registry() as registry, stocked.client(local=True) as direct:
        recipes = {
            f"task-{it}": Recipe(image=registry.push(f"task:{it}", marked(it)), pool=0) for it in "abcde"
        }
        admins[0].import_templates(recipes)
        direct.prefetch(["task-a"], wait=True)
        for name in recipes:
            with client.create(name) as box:
                assert (fleet.owner(box.id), box.read("/mark")) == (stocked, name[-1].encode())
        for name in recipes:
            admins[0].remove_template(name)


def test_a_large_create_is_handed_back_only_for_room_of_its_own_size(fleet, client):
    # With the default overcommit, a NUMA node takes one such sandbox.
    memory = [node.memory for node in client.topology().nodes]
    whole = max(memory) >> 20 << 20
    boxes = [on(node, client, memory=whole) for node in fleet.nodes for _ in memory]

    def offer(timeout):
        body = {"request": {"memory": whole, "timeout": timeout}, "count": 1, "wait": True}
        return http(fleet.nodes[0], "POST", "/v1/peer/offers", ADMIN_TOKEN, json=body | {"movable_after": 1})

    assert offer(1.3).json()["code"] == "host_overloaded"
    boxes[-1].destroy()
    assert offer(60).json()["instead"] == "node-2"


def test_an_uploaded_images_blobs_reach_every_node(fleet, admins, tmp_path):
    image = Image([*tiny_root(b"lower"), *tiny_root(b"upper")])
    admins[1].import_templates(
        {"layered": Recipe(image=admins[0].upload_image(write_layout(tmp_path, v1=image)))}
    )
    for node, blob in itertools.product(fleet.nodes, image.blobs):
        wait_for((node.store / f"roots/{blob[7:]}.tar").exists, "the blob")
    assert word(admins[2], "layered") == b"upper"
    admins[0].remove_template("layered")


@LONG
def test_an_image_spills_to_more_nodes_only_under_load(fleet, client, admins):
    root = admins[0].upload_root(tiny_root(b"x"))
    names = [f"many-{number}" for number in range(9)]
    admins[0].import_templates({name: Recipe(rootfs=root, env={"N": name}) for name in names})
    assert {it.state for it in admins[1].prefetch(names, wait=True)} == {"ready"}
    homes = {}
    for name, entry in zip(names * 2, itertools.cycle(admins[:2])):
        with entry.create(name) as box:
            assert homes.setdefault(name, fleet.owner(box.id)) is fleet.owner(box.id)
    assert len(set(homes.values())) > 1
    boxes = [client.create(names[0]) for _ in range(sum(DENSITIES))]
    assert {fleet.owner(box.id) for box in boxes} == set(fleet.nodes)
    for name in names:
        admins[2].remove_template(name)


def test_the_largest_labels_and_a_large_body_pass_between_hosts(fleet, client):
    labels = {chr(0x1F600 + n) * 128: "\U0001f40d" * 1024 for n in range(64)}
    box = on(fleet.nodes[1], client, labels=labels)
    for size in (100_000, 3_000_000):
        assert box.exec("wc -c", stdin=bytes(size)).stdout == b"%d\n" % size
    assert [it.id for it in client.list(labels)] == [box.id]
    assert [it.problem for it in client.fleet_why(labels=labels)] == [None] * 3
    assert client.operations(sandbox=box.id, labels=labels).operations
    assert client.destroy_all(labels) == [box.id]


def test_cases_run_on_any_host(fleet, client):
    def host_of_a_case():
        (case,) = client.run_cases("hostname", [""], language="bash").cases
        return fleet.owner(case.result.stdout.decode().strip())

    assert any(host_of_a_case() is not fleet.nodes[0] for _ in range(100))


def test_one_shots_and_e2b_go_through_any_node(fleet, client, monkeypatch):
    def run(number):
        body = {"code": f"print({number} * 2)", "language": "python"}
        reply = http(fleet.nodes[0], "POST", f"/run_code?token={RUN_CODE_TOKEN}", "", json=body).json()
        assert reply["run_result"]["stdout"] == f"{number * 2}\n"
        return fleet.owner(reply["executor_pod_name"])

    assert any(not fleet.nodes[0].owns(client.run("hostname").stdout.decode().strip()) for _ in range(100))
    assert any(run(number) is not fleet.nodes[0] for number in range(100))

    point_clients_at(fleet.nodes[0], monkeypatch)
    monkeypatch.setenv("E2B_API_KEY", f"e2b_{SANDBOXES_TOKEN}")
    made = e2b.Sandbox.create(metadata={"via": "e2b"})
    box = e2b.Sandbox.connect(on(fleet.nodes[1], client, labels={"via": "e2b"}).id)
    box.files.write("/tmp/x", "text")
    seen = []
    job = box.commands.run("cat /tmp/x; read line; echo $line", background=True, stdin=True, user="root")
    job.wait(on_stdout=lambda text: (seen.append(text), len(seen) == 1 and job.send_stdin("more\n")))
    assert seen == ["text", "more\n"]
    listed = e2b.Sandbox.list(e2b.SandboxQuery(metadata={"via": "e2b"})).next_items()
    assert {it.sandbox_id for it in listed} == {made.sandbox_id, box.sandbox_id}
    assert box.kill() and not box.is_running()


@LONG
def test_an_e2b_build_may_meet_another_node_with_each_call(fleet, client, monkeypatch, tmp_path):
    (tmp_path / "note").write_text("copied")
    with Balancer(fleet.nodes) as balancer:
        point_clients_at(fleet.nodes[0], monkeypatch)
        for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
            monkeypatch.setenv(name, balancer.url)
        e2b.Template.build(
            e2b.Template(file_context_path=tmp_path).from_base_image().copy("note", "/note"), "noted"
        )
        for node in fleet.nodes:
            point_clients_at(node, monkeypatch)
            box = e2b.Sandbox.create("noted")
            assert box.files.read("/note") == "copied" and box.kill()
    assert len(built_on(fleet, "noted")) == 1


@LONG
def test_a_one_shot_runs_anywhere_and_again_if_its_node_dies(fleet, client):
    entry, labels = fleet.nodes[0], {"one": "shot"}
    for _ in range(DENSITIES[0]):
        on(entry, client)
    with pytest.raises(InvalidRequest, match="nobody-at-all"):
        client.run("true", user="nobody-at-all")
    with ThreadPoolExecutor() as threads:
        call = threads.submit(
            client.run, "until test -e go; do sleep 0.05; done; hostname", labels=labels, timeout=150
        )
        (first,) = wait_for(lambda: client.list(labels))
        fleet.owner(first.id).crash()
        # The first one's lease has outlived the crash, and must not be left to expire.
        (second,) = wait_for(lambda: (now := client.list(labels)) and first.id not in str(now) and now)
        with suppress(SandboxNotFound):  # it may end before the write is answered
            second.write("go", b"")
        assert call.result().stdout.decode().strip() == second.id


def test_status_and_why_cover_the_fleet(fleet, client):
    on(fleet.nodes[2], client, labels={"step": "7"}).exec(["true"])
    rows = [line.split() for line in fleet.nodes[0].sandboxctl("status", "--fleet").stdout.splitlines()]
    assert ["Sandboxes", "1", "leased", "of", "9,", "0", "queued"] in rows
    assert [row[:4] for row in rows[-3:]] == [
        ["node-0", "up", "0", "2"],
        ["node-1", "up", "0", "3"],
        ["node-2", "up", "1", "4"],
    ]
    said = fleet.nodes[0].sandboxctl("why", "--fleet", "--label", "step=7").stdout
    assert said.splitlines()[1].split()[:2] == ["node-2", "2"] and "On node-2:" in said


@LONG
def test_a_build_that_fails_is_told_though_its_node_has_stopped_being_the_home(fleet, admins):
    first = admins[0]
    first.import_templates({"moved": Recipe(rootfs=first.upload_root(tiny_root(b"old")))})
    first.build_template("moved", Recipe(rootfs=first.upload_root([b"no archive"])), wait=False)

    def failed(node):
        with node.over_tcp(local=True) as alone:
            return any((it.name, it.state) == ("moved", "failed") for it in alone.templates())

    (home,) = wait_for(lambda: [it for it, node in zip(admins, fleet.nodes, strict=True) if failed(node)])
    home.drain()
    try:
        time.sleep(1.5)  # until its report has gone round
        for it in admins:
            with pytest.raises(TemplateError):
                it.wait_for_template("moved")
    finally:
        home.drain(False)
        first.remove_template("moved")
        fleet.settle()


def test_a_call_waits_out_a_change_of_the_admin_token(fleet, client):
    owner = fleet.nodes[1]
    box, drop_in = on(owner, client), owner.folder / "conf.d/60-token.toml"
    with owner.client() as admin, ThreadPoolExecutor() as threads:
        drop_in.write_text('api.tokens.admin = "a-token-that-only-one-has"')
        admin.reload()
        call = threads.submit(box.exec, ["true"])
        wait_for(lambda: fleet.nodes[0].sees()[owner.name] == "down")
        drop_in.unlink()
        admin.reload()
        assert call.result().ok
    fleet.settle()


def test_a_draining_node_passes_its_creates_on(fleet, client, admins):
    admins[0].drain()
    try:
        assert not any(fleet.nodes[0].owns(client.create("python").id) for _ in range(7))
    finally:
        admins[0].drain(False)


def test_a_restart_loses_nothing_and_brings_the_node_up_to_date(fleet, client, admins):
    node, root = fleet.nodes[1], admins[0].upload_root(tiny_root(b"new"))
    admins[0].import_templates({"doomed": Recipe(rootfs=root)})
    wait_for((node.store / "recipes/doomed.json").exists)
    box = on(node, client)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(box.exec, "echo x >>once; until test -e go; do sleep 0.05; done; cat once")
        wait_for(lambda: box.exec(["test", "-e", "once"]).ok)
        node.stop(signal.SIGKILL)
        streamed = threads.submit(
            lambda: wait_for(lambda: fleet.nodes[0].sees()[node.name] == "down") and box.write("go", [b""])
        )
        admins[0].remove_template("doomed")
        admins[0].import_templates({"missed": Recipe(rootfs=admins[0].upload_root(tiny_root(b"missed")))})
        assert not any(node.owns(client.create("python").id) for _ in range(3))
        node.start()
        streamed.result()
        assert call.result().stdout == b"x\n"
    wait_for((node.store / "recipes/missed.json").exists)
    with node.client(local=True) as direct:
        assert word(direct, "missed") == b"missed"
        assert "doomed" not in [it.name for it in direct.templates()]
    assert not any((it.store / "recipes/doomed.json").exists() for it in fleet.nodes)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=LONG)], ids=["killed", "silent"]
)
def test_a_dead_node_fails_only_its_own_sandboxes(local_daemon, number):
    with Fleet(local_daemon, (4, 4), 'fleet.lost_after = "1s"') as fleet, ThreadPoolExecutor() as threads:
        entry, dead = fleet.start().nodes
        with entry.over_tcp() as client, on(entry, client) as spared, on(dead, client) as doomed:
            call = threads.submit(doomed.exec, "touch begun; sleep 600")
            wait_for(lambda: doomed.exec(["test", "-e", "begun"]).ok)
            dead.process.send_signal(number)
            try:
                assert all(entry.owns(client.create("python").id) for _ in range(3))
                with pytest.raises(NodeLost, match="node-1 has been out of reach") as caught:
                    call.result()
                assert caught.value.retryable and spared.exec(["true"]).ok and len(client.list()) == 4
                assert entry.sees() == {"node-0": "up", "node-1": "lost"}
                with pytest.raises(NodeLost, match="it may be on node-1"):
                    client.create(checkpoint="saved")
            finally:
                dead.stop(signal.SIGKILL)


@LONG
def test_a_node_that_is_down_holds_up_no_renewal_of_another(fleet, client):
    away = fleet.nodes[2]
    with on(away, client, ttl=3), on(fleet.nodes[1], client, ttl=3) as spared:
        away.stop()
        try:
            until = time.time() + 6
            wait_for(lambda: spared.refresh().expires_at > until)
        finally:
            away.start()


@LONG
def test_a_new_node_gets_every_recipe(local_daemon):
    with Fleet(local_daemon, (2, 2)) as fleet:
        old, new = fleet.nodes
        with fleet.start(old) and old.client() as client:
            root = client.upload_root(tiny_root(b"x"))
            client.import_templates({f"t{n}": Recipe(rootfs=root, env={"N": str(n)}) for n in range(1200)})
        new.start()
        with new.client(local=True) as client:
            wait_for(lambda: len(client.templates()) == 1201, step=0.5)
            old.stop()
            assert word(client, "t1199") == b"x"


@LONG
def test_a_checkpoint_is_found_on_the_node_that_has_it(fleet, client):
    """Bubblewrap saves nothing, so this is a manifest alone, and its node's refusal shows the routing."""
    holder, box = fleet.nodes[2], on(fleet.nodes[1], client)
    (folder := holder.store / "checkpoints/kept").mkdir()
    rest = {"env": {}, "recipe": {}, "commands": [], "saved_at": 0, "seconds": 0, "needs": {"moon": "full"}}
    (folder / "saved.json").write_bytes(msgspec.json.encode({"version": 1, "info": box.info, **rest}))
    holder.restart()
    assert [it.name for it in client.checkpoints()] == ["kept"]
    with pytest.raises(Conflict, match="it needs the moon"):
        client.create(checkpoint="kept")
    with pytest.raises(Conflict, match="exists, on host node-2"):
        box.checkpoint("kept")
    shutil.copytree(folder, twin := fleet.nodes[0].store / "checkpoints/kept")
    fleet.nodes[0].restart()
    with pytest.raises(Conflict, match="node-0 and node-2 each have"):
        client.create(checkpoint="kept")
    client.remove_checkpoint("kept")
    assert not folder.exists() and not twin.exists()
    with pytest.raises(CheckpointNotFound):
        client.remove_checkpoint("kept")


def test_a_hosts_metrics_count_its_peers(fleet):
    def metrics():
        return http(fleet.nodes[0], "GET", "/metrics").text

    wait_for(lambda: 'sandboxd_fleet_peers{state="up"} 2.0' in metrics())
    assert "sandboxd_density " in metrics()
