"""As `blind_trial`, for the waits ahead of a command, with a bubblewrap daemon on this machine."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import requests

from benchmarks.blind_trial import run_trials
from benchmarks.frame import Bench, Report, wait_until
from benchmarks.injections import Injection
from sandboxd.model.template import Recipe
from tests.support.images import marked
from tests.support.local import RUN_CODE_TOKEN, LocalDaemon
from tests.support.registry import Registry

NATIVE = True

_DELAY = 4
_WORK = "sleep 0.5"
_DENSITY = 2
_SETTINGS = f"""
    density = {_DENSITY}
    pool.size = 1
    run_code.concurrency = 1
    run_code.languages.sh = {{ template = "python", file = "main.sh", run = "sh main.sh" }}
"""


class _Rollouts:
    """An injected rollout reaches its wait through a template that it has made, or behind other work."""

    def __init__(self, daemon: LocalDaemon, registry: Registry) -> None:
        self._daemon, self._registry = daemon, registry
        self._template = "python"

    def play(self, bench: Bench, injection: Injection, labels: dict[str, str]) -> None:
        self._template = "python"
        with injection.during(bench):
            if self._template == "python":
                self._run_code(_WORK, labels)
            else:
                assert bench.client.run(_WORK, template=self._template, labels=labels).ok
                bench.client.remove_template(self._template)
        bench.wait_for_pool()

    @contextmanager
    def build(self, bench: Bench) -> Iterator[None]:
        self._start_build(bench, secrets.token_hex(4), f"sleep {_DELAY}")
        yield

    @contextmanager
    def pull(self, bench: Bench) -> Iterator[None]:
        opened = self._registry.gates[name := secrets.token_hex(4)] = threading.Event()
        threading.Timer(_DELAY, opened.set).start()
        self._start_build(bench, name, ":")
        yield

    @contextmanager
    def backlog(self, bench: Bench) -> Iterator[None]:
        with ThreadPoolExecutor() as threads:
            ahead = threads.submit(self._run_code, f"sleep {_DELAY}", {})
            wait_until(lambda: bench.client.status().leased, "the program ahead to start")
            yield
            ahead.result()

    @contextmanager
    def full_host(self, bench: Bench) -> Iterator[None]:
        bench.client.create_group("python", _DENSITY, ttl=_DELAY)
        yield

    def _start_build(self, bench: Bench, name: str, warmup: str) -> None:
        self._template, image = f"cold-{name}", self._registry.push(f"{name}:1", marked(name))
        bench.client.build_template(self._template, Recipe(image=image, warmup=warmup), wait=False)

    def _run_code(self, code: str, labels: dict[str, str]) -> None:
        query = {"token": RUN_CODE_TOKEN, "label": [f"{key}={value}" for key, value in labels.items()]}
        with requests.Session() as session:
            session.trust_env = False
            url, program = f"{self._daemon.tcp_url}/run_code", {"code": code, "language": "sh"}
            reply = session.post(url, params=query, json=program, timeout=60).json()
        assert reply["status"] == "Success", reply


def run(bench: Bench) -> Report:
    registry, daemon = bench.enter_context(Registry()), bench.enter_context(LocalDaemon(_SETTINGS))
    bench.client, rollouts = bench.enter_context(daemon.client()), _Rollouts(daemon, registry)
    injections = {
        "build": Injection("build", "template's build", rollouts.build),
        "pull": Injection("pull", "pulling", rollouts.pull),
        "/run_code backlog": Injection("backlog", "ahead in line", rollouts.backlog),
        "full host": Injection("admission", "full host", rollouts.full_host),
    }
    bench.wait_for_pool()
    return run_trials(bench, injections, rollouts.play)
