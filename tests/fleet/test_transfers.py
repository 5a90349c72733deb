"""Export and import, between the hosts of a fleet on the in-memory backend."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sandboxd import (
    AsyncClient,
    Client,
    Conflict,
    InvalidRequest,
    SandboxCrashed,
    SandboxNotFound,
    TemplateError,
)
from sandboxd.errors import Forbidden, HostOverloaded
from tests.support.images import digest, tiny
from tests.support.local import SANDBOXES_TOKEN, free_port
from tests.support.memory.daemon import MemoryDaemon
from tests.support.registry import Registry
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def registry():
    with Registry("secret", bearer=True) as registry:
        yield registry


@pytest.fixture(scope="module")
def hosts(registry, tmp_path_factory):
    """The second is drained, so that sandboxes start on the first."""
    folder, ports = tmp_path_factory.mktemp("home"), [free_port(), free_port()]
    (folder / "auth.json").write_text(
        json.dumps({"auths": {registry.address: {"auth": registry.credentials}}})
    )
    (folder / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{registry.address}/blocked"\nblocked = true'
    )
    signed = {"docker": {f"{registry.address}/signed": [{"type": "signedBy"}]}}
    (settings := folder / ".config/containers").mkdir(parents=True)
    (settings / "policy.json").write_text(
        json.dumps({"default": [{"type": "insecureAcceptAnything"}], "transports": signed})
    )
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("CONTAINERS_REGISTRIES_CONF", f"{folder}/registries.conf")
        patch.setenv("HOME", str(folder))
        daemons = [
            MemoryDaemon(f"""
                api.listen = "127.0.0.1:{port}"
                fleet.node = "host-{port}"
                fleet.peers = {json.dumps([f"http://127.0.0.1:{it}" for it in ports])}
                images.auth_file = "{folder}/auth.json"
            """)
            for port in ports
        ]
        for daemon, port in zip(daemons, ports, strict=True):
            daemon.tcp_url = f"http://127.0.0.1:{port}"
            stack.push(daemon.__exit__)
        list(threads.map(MemoryDaemon.start, daemons))
        for daemon in daemons:
            with daemon.client() as client:
                wait_for(lambda: [it.state for it in client.fleet_status().members] == ["up", "up"])
        yield daemons


@pytest.fixture
def clients(hosts):
    with hosts[0].client(local=True) as first, hosts[1].client() as second:
        yield first, second
        for client in (first, second):
            client.drain(False)
        for box in second.list():
            box.destroy()
        for info in second.checkpoints():
            second.remove_checkpoint(info.name)


def test_a_drained_host_loses_nothing(hosts, clients, registry):
    first, second = clients
    box = first.create("python", labels={"run": "moved"}, env={"A": "b"})
    box.exec("echo early >log")
    box.checkpoint("early", keep_for=1000)
    box.exec("echo late >>log")
    box.pause(keep_for=7000)
    first.drain()

    exported = hosts[0].sandboxctl("export", "--all", "--remove", f"{registry.address}/saved")
    assert exported.returncode == 0, exported.stderr
    assert not any((hosts[0].store / "checkpoints").iterdir()) and not any(
        (hosts[0].store / "paused").iterdir()
    )
    with pytest.raises(SandboxNotFound, match=f"exported to {registry.address}/saved@sha256"):
        box.resume()
    with pytest.raises(HostOverloaded, match="draining"):
        first.import_saved(exported.stdout.split()[0])
    imported = hosts[1].sandboxctl("import", f"{registry.address}/saved:none", *exported.stdout.split())
    assert (imported.returncode, imported.stdout.split()) == (1, ["early", box.id]), imported.stderr
    assert "saved:none" in imported.stderr

    assert second.saved_here().paused == [box.id]
    assert re.search(r"\(in 11\dmin\)", hosts[1].sandboxctl("inspect", box.id, check=True).stdout)
    assert re.search(r"paused,11\dmin", hosts[1].sandboxctl("ls", check=True).stdout)
    with hosts[0].client() as entry:
        (moved := entry.get(box.id)).resume()
        assert (moved.exec("cat log").stdout, moved.labels) == (b"early\nlate\n", {"run": "moved"})
        assert entry.create(checkpoint="early").exec("cat log").stdout == b"early\n"
        assert 900 < entry.checkpoints()[0].kept_until - time.time() < 1000
        hosts[1].restart()
        wait_for(lambda: [it.state for it in entry.fleet_status().members] == ["up", "up"])
        assert moved.exec("cat log").stdout == b"early\nlate\n"


async def test_names_and_ids_stay_unique_and_a_resend_is_harmless(hosts, clients, registry):
    first, second = clients
    box = first.create("python")
    box.checkpoint("one")
    with pytest.raises(Conflict, match="is running"):
        box.export(f"{registry.address}/unique:paused")
    box.pause()
    registry.faults["upload"].append(lambda handler, _: handler.refuse(503, "BUSY", "later"))
    async with AsyncClient(hosts[1].url) as other:
        checkpoint = await other.export_checkpoint("one", f"{registry.address}/unique:one")
        paused = await (await other.get(box.id)).export(f"{registry.address}/unique:paused")
        for client in (first, second):
            for exported in (checkpoint, paused):
                with pytest.raises(Conflict, match=r"exists|another host has"):
                    client.import_saved(exported.reference)
        arrivals = [await other.import_saved(checkpoint.reference, name="two") for _ in range(2)]
    assert arrivals[0] == arrivals[1] and second.saved_here().checkpoints == ["two"]
    assert second.import_saved(checkpoint.reference, name="two", keep_for=1000).checkpoint.kept_until
    box.resume()


def test_the_backup_of_a_crashed_sandbox_is_imported_and_its_own_end_is_told(hosts, clients, registry):
    first, second = clients
    (box := first.create("python")).pause()
    backup = box.export(f"{registry.address}/backup:1").reference
    box.resume()
    box.exec("reboot")
    second.import_saved(backup)
    box = second.get(box.id)
    moved = box.export(f"{registry.address}/backup:2", remove=True).reference
    with hosts[0].client() as entry:
        entry.import_saved(moved)
        box.export(f"{registry.address}/backup:3", remove=True)
        second.import_saved(moved)
        box.resume()
        box.exec("reboot")
        time.sleep(1.2)  # until no report lists it
        for client in (entry, second):
            with pytest.raises(SandboxCrashed):
                client.get(box.id)
        entry.import_saved(moved)
        box.destroy()
        time.sleep(1.2)
        for client in (entry, second):
            with pytest.raises(SandboxNotFound, match="destroyed"):
                client.get(box.id)


def test_of_two_imports_at_once_the_later_is_refused(clients, registry):
    first, second = clients
    (box := first.create("python")).pause()
    reference = box.export(f"{registry.address}/twice:1", remove=True).reference
    (layer,) = json.loads(registry.blobs[registry.tags["twice:1"]])["layers"]

    def let_the_other_overtake(handler, data):
        second.import_saved(reference)
        handler.reply(200, data)

    registry.faults[layer["digest"]].append(let_the_other_overtake)
    with pytest.raises(Conflict, match="another host has"):
        first.import_saved(reference)
    assert (first.saved_here().paused, second.saved_here().paused) == ([], [box.id])


def rewritten(registry, change):
    """The tag `bad:1`, for `bad:good` with another description."""
    manifest = json.loads(registry.blobs[registry.tags["bad:good"]])
    change(description := json.loads(registry.blobs[manifest["config"]["digest"]]))
    config = json.dumps(description).encode()
    manifest["config"] |= {"digest": digest(config), "size": len(config)}
    for data in (config, text := json.dumps(manifest).encode()):
        registry.blobs[digest(data)] = data
        registry.holdings["bad"].add(digest(data))
    registry.tags["bad:1"] = digest(text)
    return f"{registry.address}/bad:1"


def test_what_cannot_be_loaded_is_refused_and_leaves_nothing(hosts, clients, registry):
    first, second = clients
    first.create("python").checkpoint("good")
    good = first.export_checkpoint("good", f"{registry.address}/bad:good", remove=True).reference
    for change, error, words in (
        (lambda it: it["saved"]["needs"].update(CPU="Z80"), Conflict, "needs the CPU Z80"),
        (lambda it: it.update(vmm="1.3.0"), Conflict, r"Firecracker 1\.3\.0"),
        (lambda it: it.update(version=2, kind=[]), Conflict, "later sandboxd"),
        (lambda it: it["saved"]["info"].update(kept_until=1), Conflict, "expired"),
        (lambda it: it.pop("saved"), TemplateError, "damaged"),
        (lambda it: it.update(kind="paused"), TemplateError, "not its sandbox's id"),
        (lambda it: it["files"][0].update(name="../memory"), TemplateError, "not those of a sandbox"),
        (lambda it: it["files"][0].update(name="firecracker"), TemplateError, "not those of a sandbox"),
        (lambda it: it["files"][0].update(length=1), TemplateError, "memory of .* is damaged"),
    ):
        with pytest.raises(error, match=words):
            second.import_saved(rewritten(registry, change))
    (layer,) = json.loads(registry.blobs[registry.tags["bad:good"]])["layers"]
    registry.faults[layer["digest"]].append(lambda handler, data: handler.reply(200, data[::-1]))
    with pytest.raises(TemplateError, match=r"memory of .* is damaged or cut short"):
        second.import_saved(good)
    with pytest.raises(TemplateError, match="not an exported sandbox"):
        second.import_saved(registry.push("image:1", tiny()))
    assert not second.checkpoints()
    wait_for(lambda: not any((hosts[1].store / "work").iterdir()))
    assert second.import_saved(good).checkpoint.name == "good"


def test_a_refused_export_removes_nothing(hosts, clients, registry):
    first, _ = clients
    first.create("python").checkpoint("kept")
    registry.faults["upload"].append(lambda handler, _: handler.refuse(400, "DENIED", "over quota"))
    for reference, error, words in (
        (f"{registry.address}/full:1", TemplateError, "cannot push .* over quota"),
        (f"{registry.address}/blocked:1", TemplateError, "cannot push .* blocks"),
        (f"{registry.address}/signed:1", Conflict, "wants .* signed"),
        (f"{registry.address}/saved@{digest(b'')}", InvalidRequest, "cannot export"),
    ):
        with pytest.raises(error, match=words):
            first.export_checkpoint("kept", reference, remove=True)
    with pytest.raises(TemplateError, match=r"cannot pull .* blocks"):
        first.import_saved(f"{registry.address}/blocked:1")
    with Client(hosts[0].tcp_url, SANDBOXES_TOKEN) as trainer:
        with pytest.raises(Forbidden):
            trainer.export_checkpoint("kept", f"{registry.address}/saved:1")
        with pytest.raises(Forbidden):
            trainer.import_saved(f"{registry.address}/saved:1")
    assert "full:1" not in registry.tags and first.create(checkpoint="kept").exec("true").ok
