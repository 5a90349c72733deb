"""`POST /containers/create`: Docker's options as a sandbox and a record."""

import math
import posixpath
import re
import secrets
import time
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from sandboxd.api.bodies import json_response
from sandboxd.api.docker.calls import Routes, read_body, unsupported
from sandboxd.api.docker.hijack import require_half_close
from sandboxd.api.docker.images import find_image
from sandboxd.api.docker.options import (
    Config,
    HostConfig,
    checked,
    read_options,
    signal_number,
    variables,
    words,
)
from sandboxd.api.docker.peers import ask, named_elsewhere
from sandboxd.api.docker.ports import wanted_ports
from sandboxd.api.docker.record import MARK, NAME_LABEL, VERSION, Record, container_id
from sandboxd.api.docker.table import CONTAINERS, Containers, name_in_use
from sandboxd.api.front import WORK, Endpoint
from sandboxd.errors import InvalidRequest
from sandboxd.model.image import ContainerImage, ImageConfig, check_platform
from sandboxd.model.network import Network
from sandboxd.model.sandbox import MIN_MEMORY, CreateRequest, Labels
from sandboxd.model.units import parse_size
from sandboxd.service import Host, Sandboxes

routes = Routes()
_MOST_LABELS = 60


@routes.add("POST", "/containers/create")
async def create(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    containers, warnings = request.app[CONTAINERS], list[str]()
    check_platform(request.query.get("platform", ""))
    name = _name(chosen := request.query.get("name", ""))
    body = await read_body(request, dict[str, Any])
    if not isinstance(host_body := body.pop("HostConfig", None) or {}, dict):
        raise InvalidRequest("HostConfig is not an object")
    asked, host_config = read_options(body, Config, warnings), read_options(host_body, HostConfig, warnings)
    if asked.attach_stdout:  # or the attach would be refused, and leave the container behind
        require_half_close(request)
    network = _network(sandboxes.host, asked, host_config)
    image = await find_image(sandboxes, asked.image)
    config = merged(asked, image.config)
    ports = wanted_ports(config, host_config, warnings)
    wanted = {
        "template": image.template,
        "labels": _sandbox_labels(asked.labels) | MARK | {NAME_LABEL: name},
        "env": variables(asked.env),
        "network": network,
        **await _default_size(sandboxes, image),
        **_size(host_config),
    }
    with containers.reserved(name):
        if chosen and (taken := await named_elsewhere(sandboxes, name)):
            raise name_in_use(name, container_id(taken))
        # A published port belongs on the loopback of the host that the client talks to.
        # The lease is the usual short one until the container has its record.
        (info,) = await (sandboxes.here if ports else sandboxes).create(checked(wanted, CreateRequest), 1)
        record = Record(
            version=VERSION,
            sandbox_id=info.id,
            name=name,
            image_id=image.id,
            config=config,
            host_config=host_config,
            ports=ports,
            folders=[
                it for it in (asked.working_dir, *asked.volumes) if it not in ("", image.config.working_dir)
            ],
            created=(now := time.time()),
            expires=now + sandboxes.host.config.docker.max_life,
        )
        try:
            await _hand_over(sandboxes, containers, record)
        except BaseException:
            request.app[WORK].start(sandboxes.destroy(info.id))
            raise
    return json_response({"Id": container_id(info.id), "Warnings": warnings}, 201)


async def _hand_over(sandboxes: Sandboxes, containers: Containers, record: Record) -> None:
    if other := await sandboxes.owner(record.sandbox_id):
        await ask(other, "POST", "/containers/adopt", msgspec.json.encode(record))
    else:
        containers.add(record)


async def _adopt(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    """From the host that took the create, whose fleet put the sandbox here."""
    request.app[CONTAINERS].add(await read_body(request, Record))
    return json_response({})


routes.append(Endpoint("POST", "/containers/adopt", "admin", _adopt))


def merged(asked: Config, image: ImageConfig) -> Config:
    """As Docker does it: an entrypoint of the caller's drops the image's command, and [""] is none."""
    entrypoint = words(image.entrypoint if asked.entrypoint is None else asked.entrypoint)
    cmd = words(asked.cmd) or ([] if words(asked.entrypoint) else words(image.cmd))
    entrypoint = [] if entrypoint == [""] else entrypoint
    if not (entrypoint or cmd):
        raise InvalidRequest("no command specified", "the image has none, so give one")
    if relative := [it for it in (asked.working_dir, *asked.volumes) if it and not posixpath.isabs(it)]:
        raise InvalidRequest(f"the path {relative[0]!r} is invalid, it needs to be an absolute path")
    own = variables(asked.env)
    if unset := [it for it in asked.env if it in image.variables and it not in own]:
        raise unsupported(f"unsetting the image's {unset[0]}", f"give it an empty value, with {unset[0]}=")
    stop_signal = asked.stop_signal or image.stop_signal
    signal_number(stop_signal or "TERM")
    return replace(
        asked,
        entrypoint=entrypoint or None,
        cmd=cmd or None,
        env=asked.env + [f"{name}={value}" for name, value in image.variables.items() if name not in own],
        user=asked.user or image.user,
        working_dir=asked.working_dir or image.working_dir,
        labels=(image.labels or {}) | asked.labels,
        exposed_ports=(image.exposed_ports or {}) | asked.exposed_ports,
        volumes=(image.volumes or {}) | asked.volumes,
        stop_signal=stop_signal,
    )


def _name(chosen: str) -> str:
    if chosen and not re.fullmatch(r"/?[a-zA-Z0-9][a-zA-Z0-9_.-]{1,254}", chosen):
        raise InvalidRequest(
            f"Invalid container name ({chosen})", "use 2 to 255 of [a-zA-Z0-9_.-], from a letter or a digit"
        )
    return chosen.removeprefix("/") or f"container_{secrets.token_hex(6)}"


def _network(host: Host, config: Config, host_config: HostConfig) -> Network:
    if (mode := host_config.network_mode) not in ("", "default", "bridge", "none"):
        raise unsupported(
            "the host's network" if mode == "host" else f"the network {mode!r}",
            "use the default network, or `--network none`, and publish ports with -p",
        )
    can = host.has_network and host.config.network.enabled
    return host.config.docker.network if can and mode != "none" and not config.network_disabled else "none"


async def _default_size(sandboxes: Sandboxes, image: ContainerImage) -> dict[str, int]:
    """An image's own template has the sizes of the day on which it came, and [images] may have changed."""
    if not image.template.endswith(image.id.removeprefix("sha256:")):
        return {}
    then, now = (await sandboxes.templates.find(image.template)).recipe, sandboxes.host.config.images
    return {
        it: getattr(now, it) for it in ("vcpus", "memory", "disk") if getattr(now, it) != getattr(then, it)
    }


def _size(host_config: HostConfig) -> dict[str, int]:
    """A guest has whole CPUs, and does not boot in less than MIN_MEMORY."""
    cpus = host_config.nano_cpus / 1e9 or max(host_config.cpu_quota, 0) / (host_config.cpu_period or 100_000)
    size = {"vcpus": math.ceil(cpus), "memory": host_config.memory}
    if host_config.memory > 0:
        size["memory"] = max(host_config.memory, MIN_MEMORY)
    for key, value in host_config.storage_opt.items():
        if key != "size":
            raise unsupported(f"the storage option {key!r}", "give only `size`")
        try:
            size["disk"] = parse_size(value)
        except ValueError as error:
            raise InvalidRequest(f"the storage option `size`: {error}") from None
    return {name: value for name, value in size.items() if value}


def _sandbox_labels(labels: dict[str, str]) -> dict[str, str]:
    """Those that fit, so that `sandboxctl why` can pick containers by them."""
    fitting: dict[str, str] = {}
    for key, value in list(labels.items())[:_MOST_LABELS]:
        with suppress(msgspec.ValidationError):
            fitting |= msgspec.convert({key: value}, Labels)
    return fitting
