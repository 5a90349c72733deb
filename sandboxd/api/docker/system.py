"""What clients ask before anything else."""

import os
import time
from collections import Counter

from aiohttp import web

from sandboxd.api.bodies import json_response
from sandboxd.api.docker.calls import API_VERSION, OLDEST_API_VERSION, Routes, timestamp
from sandboxd.api.docker.table import CONTAINERS
from sandboxd.service import Sandboxes
from sandboxd.version import __version__

routes = Routes()
#: Programs compare this to decide what they may ask for, so it is Docker's number for `API_VERSION`.
_VERSION = f"25.0.0+sandboxd.{__version__}"


@routes.add("HEAD", "/_ping")
@routes.add("GET", "/_ping")
async def ping(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    # Builder 1 is `POST /build`. The other is BuildKit.
    headers = {"Api-Version": API_VERSION, "Ostype": "linux", "Builder-Version": "1", "Swarm": "inactive"}
    return web.Response(text="OK", headers=headers | {"Docker-Experimental": "false"})


@routes.add("GET", "/version")
async def version(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    details = {"ApiVersion": API_VERSION, "MinAPIVersion": OLDEST_API_VERSION, "Os": "linux", "Arch": "amd64"}
    engine = {"Name": "sandboxd", "Version": __version__, "Details": details}
    return json_response(
        details | {"Platform": {"Name": "sandboxd"}, "Version": _VERSION, "Components": [engine]}
    )


@routes.add("GET", "/info")
async def info(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    config = sandboxes.host.config
    states = Counter(container.record.status for container in request.app[CONTAINERS])
    return json_response(
        {
            "Name": config.fleet.name,
            "ServerVersion": _VERSION,
            "Containers": states.total(),
            "ContainersRunning": states["running"],
            "ContainersPaused": states["paused"],
            "ContainersStopped": states["created"] + states["exited"],
            "OperatingSystem": "sandboxd",
            "OSType": "linux",
            "Architecture": "x86_64",
            "NCPU": os.cpu_count(),
            "MemTotal": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "SystemTime": timestamp(time.time()),
            "Driver": "overlay",
            "LoggingDriver": "json-file",
            "DefaultRuntime": config.backend,
            "Runtimes": {config.backend: {}},
            "Swarm": {"LocalNodeState": "inactive"},
            "SecurityOptions": [],
            # The CLI warns of each of these that is false.
            "MemoryLimit": True,
            "SwapLimit": True,
            "CpuCfsPeriod": True,
            "CpuCfsQuota": True,
            "IPv4Forwarding": True,
        }
    )
