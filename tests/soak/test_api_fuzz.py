"""schemathesis against every route: nothing may end in a 500."""

import json
import urllib.request
from contextlib import suppress

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sandboxd import SandboxdError
from tests.support.local import ADMIN_TOKEN
from tests.support.soak import SCALE

HEADERS = {"Authorization": f"Bearer {ADMIN_TOKEN}"}


def test_no_request_ends_in_a_500(start_daemon, tmp_path, monkeypatch):
    # A made-up image name must not lead the daemon to any registry.
    (tmp_path / ".config/containers").mkdir(parents=True)
    (tmp_path / ".config/containers/policy.json").write_text('{"default": [{"type": "reject"}]}')
    monkeypatch.setenv("HOME", str(tmp_path))
    daemon = start_daemon("density = 4\nlimits.queue = 0\ncommands.timeout = 1")
    with urllib.request.urlopen(
        urllib.request.Request(f"{daemon.tcp_url}/openapi.json", headers=HEADERS)
    ) as reply:
        schema = schemathesis.openapi.from_dict(json.load(reply))
    schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
    statuses = set()

    def live_ids():
        with suppress(SandboxdError, KeyError):
            return client.get(known["id"]) and known
        for box in client.list():
            box.destroy()
        box = client.create("python", labels={"fuzz": "target"}, ttl=3600)
        known.update(id=box.id, command=box.start(["echo", "hello"]).id)
        return known

    def fuzz(operation):
        modes = schemathesis.GenerationMode

        @settings(
            max_examples=1 + 2 * SCALE, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
        )
        @given(st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in modes)), st.integers(0, 3))
        def run(case, real):
            for name in {"id", "command"} & set(case.path_parameters or ()) if real < 3 else ():
                case.path_parameters[name] = live_ids()[name]
            with suppress(requests.ReadTimeout):  # some routes wait for as long as they are asked to
                response = case.call(base_url=daemon.tcp_url, headers=HEADERS, timeout=2)
                statuses.add(response.status_code)
                assert response.status_code != 500, response.text

        run()

    known = {}
    with daemon.client() as client:
        for operation in schema.get_all_operations():
            fuzz(operation.ok())
            client.drain(False)
        assert client.status()
    assert {200, 204, 400, 404} <= statuses
