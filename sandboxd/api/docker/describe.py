"""Containers as `inspect` and `ps` show them, and the filters that pick them."""

import re
import time
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from sandboxd.api.bodies import json_response
from sandboxd.api.docker.calls import Routes, filters, flag, integer, timestamp, unsupported
from sandboxd.api.docker.container import Container
from sandboxd.api.docker.images import find_image
from sandboxd.api.docker.options import words
from sandboxd.api.docker.peers import ask_all
from sandboxd.api.docker.record import Record
from sandboxd.api.docker.table import CONTAINERS, at_container, container_of
from sandboxd.errors import InvalidRequest, NotFound
from sandboxd.service import Sandboxes

routes = Routes()
Test = Callable[[Container], object]

_STATES = ("created", "restarting", "running", "removing", "paused", "exited", "dead")
_UNITS = ((2 * 86400, 86400, "days"), (2 * 3600, 3600, "hours"), (120, 60, "minutes"), (2, 1, "seconds"))


# `docker inspect` asks this of an image's name too, which may have slashes.
@routes.add("GET", "/containers/{container:.+}/json", at=at_container)
async def inspect(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    record = container.record
    program, *arguments = _command(record)
    ports: dict[str, Any] = dict.fromkeys(record.config.exposed_ports if container.running else ())
    for port in record.bound:
        binding = {"HostIp": port.host_ip, "HostPort": str(port.host_port)}
        ports[f"{port.port}/tcp"] = [*(ports.get(f"{port.port}/tcp") or ()), binding]
    state = {
        "Status": record.status,
        "Running": container.running,
        "Paused": record.status == "paused",
        "Restarting": False,
        "OOMKilled": record.oom_killed,
        "Dead": False,
        # Harnesses kill this process on their own machine when a stop fails.
        "Pid": 0,
        "ExitCode": record.exit_code,
        "Error": record.error,
        "StartedAt": timestamp(record.started),
        "FinishedAt": timestamp(record.finished),
    }
    log_config = {"LogConfig": {"Type": "json-file", "Config": {}}}
    return json_response(
        {
            "Id": container.id,
            "Name": f"/{record.name}",
            "Created": timestamp(record.created),
            "Path": program,
            "Args": arguments,
            "State": state,
            "Image": record.image_id,
            "RestartCount": 0,
            "Platform": "linux",
            "ExecIDs": [it.id for it in container.execs.by_id.values() if it.running] or None,
            "Mounts": [],
            "Config": msgspec.to_builtins(record.config) | {"Hostname": record.sandbox_id},
            "HostConfig": msgspec.to_builtins(record.host_config) | log_config,
            "NetworkSettings": {"Ports": ports, "IPAddress": "", "Networks": {}},
        }
    )


@routes.add("GET", "/containers/json")
async def list_containers(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    given = filters(request, ("ancestor", "exited", "id", "label", "name", "status"))
    limit = integer(request, "limit", 0)
    everything = flag(request, "all") or limit > 0 or "status" in given
    found = [_summary(it) for it in await _select(sandboxes, request, given) if everything or it.running]
    for there in await ask_all(sandboxes, "GET", f"/containers/json?{request.rel_url.raw_query_string}"):
        found += there
    found.sort(key=lambda it: -it["Created"])
    return json_response(found[:limit] if limit > 0 else found)


@routes.add("POST", "/containers/prune")
async def prune(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    stopped = [it for it in await _select(sandboxes, request, filters(request, ("label",))) if not it.running]
    for container in stopped:
        await container.remove()
    removed = [it.id for it in stopped]
    for there in await ask_all(sandboxes, "POST", f"/containers/prune?{request.rel_url.raw_query_string}"):
        removed += there["ContainersDeleted"]
    return json_response({"ContainersDeleted": removed, "SpaceReclaimed": 0})


async def _select(sandboxes: Sandboxes, request: web.Request, given: dict[str, list[str]]) -> list[Container]:
    """Newest first. A container must have every label, and one of the values of each other filter."""
    tests = [[await _test(sandboxes, name, value) for value in values] for name, values in given.items()]
    rules = [all if name == "label" else any for name in given]
    return [
        container
        for container in sorted(request.app[CONTAINERS], key=lambda it: -it.record.created)
        if all(rule(test(container) for test in each) for rule, each in zip(rules, tests, strict=True))
    ]


async def _test(sandboxes: Sandboxes, name: str, value: str) -> Test:
    if name == "label":
        key, equals, wanted = value.partition("=")
        return lambda it: key in (labels := it.record.config.labels) and (not equals or labels[key] == wanted)
    if name == "name":
        pattern = _pattern(value)
        return lambda it: pattern.search(it.record.name) or pattern.search(f"/{it.record.name}")
    if name == "id":
        return lambda it: it.id.startswith(value)
    if name == "exited":
        return lambda it: it.record.status == "exited" and str(it.record.exit_code) == value
    if name == "status":
        if value not in _STATES:
            raise InvalidRequest(f"invalid filter 'status={value}'", f"use one of: {', '.join(_STATES)}")
        return lambda it: it.record.status == value
    try:
        image = await find_image(sandboxes, value)
    except NotFound:
        return lambda _: False
    return lambda it: it.record.image_id == image.id


def _pattern(text: str) -> re.Pattern[str]:
    """Python's matcher, unlike Go's, can take for ever, and would stop the whole daemon."""
    if re.search(r"\)[*+{]", text) or len(re.findall("[*+{]", text)) > 2 or len(re.findall("[(?]", text)) > 4:
        raise unsupported(f"so intricate a pattern as {text!r}", "give several simpler `name` filters")
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise InvalidRequest(f"invalid filter 'name={text}': {error}") from None


def _command(record: Record) -> list[str]:
    return words(record.config.entrypoint) + words(record.config.cmd)


def _summary(container: Container) -> dict[str, Any]:
    record = container.record
    program, *arguments = _command(record)
    return {
        "Id": container.id,
        "Names": [f"/{record.name}"],
        "Image": record.config.image,
        "ImageID": record.image_id,
        "Command": " ".join([program, *(f"'{it}'" if " " in it else it for it in arguments)]),
        "Created": int(record.created),
        "Ports": [
            {"IP": it.host_ip, "PrivatePort": it.port, "PublicPort": it.host_port, "Type": "tcp"}
            for it in record.bound
        ],
        "Labels": record.config.labels,
        "State": record.status,
        "Status": _status(record),
        "HostConfig": {"NetworkMode": record.host_config.network_mode},
        "NetworkSettings": {"Networks": {}},
        "Mounts": [],
    }


def _status(record: Record) -> str:
    if record.status == "created":
        return "Created"
    if record.status == "exited":
        return f"Exited ({record.exit_code}) {_age(record.finished)} ago"
    return f"Up {_age(record.started)}" + " (Paused)" * (record.status == "paused")


def _age(moment: float | None) -> str:
    seconds = time.time() - (moment or 0)
    return next(
        (f"{seconds // unit:.0f} {name}" for least, unit, name in _UNITS if seconds >= least), "1 second"
    )
