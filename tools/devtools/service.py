"""Starts sandboxd in the test host and waits for its python template."""

import http.client
import json
import time
from contextlib import closing
from dataclasses import dataclass

from . import ssh
from .errors import ToolError, say
from .machine import Machine

READY_SECONDS = 600
PROGRESS_SECONDS = 10
UNIT_CHECK_SECONDS = 3


@dataclass(frozen=True)
class Template:
    state: str
    error: str = ""
    detail: str = ""


def parse_template(status: int, body: bytes) -> Template:
    text = " ".join(body.decode(errors="replace").split())[:300]
    if status == http.HTTPStatus.SERVICE_UNAVAILABLE:
        return Template("unavailable")
    try:
        fields = json.loads(body)
        return Template(fields["state"], fields.get("error") or "", fields.get("detail") or "")
    except (ValueError, KeyError, TypeError):
        return Template("failed", f"the API answered {status}: {text}")


def template(host: Machine) -> Template:
    with closing(http.client.HTTPConnection("127.0.0.1", host.api_port, timeout=5)) as connection:
        try:
            connection.request(
                "GET", "/v1/templates/python", headers={"Authorization": f"Bearer {host.token}"}
            )
            response = connection.getresponse()
            return parse_template(response.status, response.read())
        except (OSError, http.client.HTTPException):
            return Template("no answer from sandboxd")


def _failure(host: Machine, cause: str, cursor: str) -> ToolError:
    read = f"journalctl --no-pager --no-hostname --lines=40 --after-cursor='{cursor}' --unit='sandboxd*'"
    journal = ssh.script(host, read, doing="read the journal").rstrip()
    return ToolError(f"{cause}; for more, run `tools/testhost run -- journalctl -u 'sandboxd*'`", journal)


def _unit(host: Machine) -> dict[str, str]:
    show = "systemctl show --property=ActiveState,SubState,NRestarts sandboxd.service"
    lines = ssh.script(host, show, doing="ask systemd about sandboxd").splitlines()
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def start(host: Machine) -> None:
    current = template(host)
    if current.state == "ready":
        return
    # A template that failed earlier gets another try.
    verb = "restart" if current.state == "failed" else "start"
    steps = f"journalctl --quiet --lines=0 --show-cursor; systemctl {verb} --no-block sandboxd.service"
    cursor = ssh.script(host, steps, doing="start sandboxd").partition("cursor: ")[2].partition("\n")[0]
    restarts = int(_unit(host)["NRestarts"])
    say("starting sandboxd and waiting for the python template")
    started = reported = checked = time.monotonic()
    step = ""
    time.sleep(1)

    while (current := template(host)).state != "ready":
        now = time.monotonic()
        if current.state == "failed":
            raise _failure(host, f"the python template failed: {current.error}", cursor)
        if now - started > READY_SECONDS:
            raise _failure(host, f"the python template is not ready after {READY_SECONDS} s", cursor)
        if now - checked > UNIT_CHECK_SECONDS:
            checked, unit = now, _unit(host)
            if int(unit["NRestarts"]) > restarts or unit["ActiveState"] in ("failed", "inactive"):
                raise _failure(host, "sandboxd does not stay up", cursor)
        if now - reported > PROGRESS_SECONDS or current.detail != step:
            reported, step = now, current.detail
            say(f"python template: {step or current.state} ({now - started:.0f} s)")
        time.sleep(0.5)
    say(f"the python template is ready after {time.monotonic() - started:.0f} s")
