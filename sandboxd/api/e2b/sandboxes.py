"""Control calls for sandboxes."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from sandboxd.api.auth import port_token, sandbox_token
from sandboxd.api.bodies import json_response
from sandboxd.api.e2b.calls import (
    ENVD_VERSION,
    Refusal,
    Routes,
    page,
    read_body,
    require_snapshots,
    sandbox_in_path,
    timestamp,
    unsupported,
)
from sandboxd.api.e2b.guest import BASE, TEMPLATE_VARIABLE
from sandboxd.api.e2b.names import build_id, find_template, our_name, their_name
from sandboxd.api.e2b.network import NetworkOptions, default_policy, policy_of
from sandboxd.api.intake import MOST_PARAMETERS
from sandboxd.errors import CheckpointNotFound, HostOverloaded, InvalidRequest, LimitExceeded, SandboxdError
from sandboxd.model.checkpoint import ResumeRequest
from sandboxd.model.ports import PortAccess
from sandboxd.model.sandbox import CreateRequest, Labels, OnExpiry, SandboxInfo, Usage
from sandboxd.model.template import is_template_name
from sandboxd.model.text import Argument, Name, VariableName
from sandboxd.model.units import MIB
from sandboxd.service import Sandboxes, Templates

routes = Routes()
Lifetime = Annotated[float, Meta(ge=0, le=366 * 86400)]
DEFAULT_LIFETIME = 300.0
#: For room on the host. The SDK hangs up after 60 s.
WAIT = 50.0
_AT_ONCE = 0.001
#: Set where the caller has refused public traffic, so that the sandbox's host names hold no token.
_PRIVATE_VARIABLE = "E2B_PRIVATE_TRAFFIC"


class Terms(Struct, rename="camel"):
    timeout: Lifetime | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")
    #: False asks for the files alone to be saved, or restored.
    memory: bool | None = None

    def check(self, vcpus: int, memory: int) -> None:
        if self.cpu_count not in (None, vcpus) or self.memory_mb not in (None, memory // MIB):
            raise unsupported("a size other than the template's", "build a template of that size")


class AutoResume(Struct, frozen=True):
    enabled: bool = False


class NewSandbox(Terms, rename="camel"):
    template: Name = field(default=BASE, name="templateID")
    metadata: Labels = {}
    env_vars: dict[VariableName, Argument] = {}
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    network: NetworkOptions = field(default_factory=NetworkOptions)
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = AutoResume()
    paused_retention_seconds: Any = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None

    @property
    def on_expiry(self) -> OnExpiry:
        if not self.auto_pause:
            return "destroy"
        return "pause" if self.auto_pause_memory else "pause_without_memory"


@routes.add("POST", "/v2/sandboxes", "/sandboxes", in_any_worker=True)
async def create(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body = await read_body(request, NewSandbox)
    for name in ("paused_retention_seconds", "mcp", "iam", "volume_mounts"):
        if getattr(body, name):
            raise unsupported(f"the option {name}")
    if body.auto_pause:
        require_snapshots(sandboxes.host)
    options = replace(body.network, allow_internet_access=body.allow_internet_access)
    key = request.headers.get("Idempotency-Key")
    wanted = CreateRequest(
        ttl=body.timeout or DEFAULT_LIFETIME,
        labels=body.metadata,
        env=body.env_vars | ({_PRIVATE_VARIABLE: "true"} if options.allow_public_traffic is False else {}),
        timeout=WAIT,
        network=policy_of(options, default_policy(sandboxes.host)),
        on_expiry=body.on_expiry,
        auto_resume=body.auto_resume.enabled,
        idempotency_key=hashlib.sha256(key.encode(errors="replace")).hexdigest() if key else None,
    )
    try:
        (info,) = await sandboxes.create(await _with_origin(sandboxes.templates, body, wanted), 1)
    except CheckpointNotFound:
        raise Refusal(404, f"the template {body.template!r} does not exist") from None
    except HostOverloaded as error:
        # On these words Harbor waits for as long as it takes.
        busy = "the host is busy, or at its maximum number of concurrent sandboxes"
        raise Refusal(429, f"{busy}: {error}") from None
    try:
        body.check(info.vcpus, info.memory)
    except Refusal:
        await sandboxes.destroy(info.id)
        raise
    return json_response(describe(sandboxes, request, info, wanted.env), 201)


@routes.add("POST", "/v2/sandboxes/{id}/connect", "/sandboxes/{id}/connect", "/sandboxes/{id}/resume")
async def connect(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body, box = await read_body(request, Terms), sandbox_in_path(sandboxes, request)
    info, lifetime = box.info, body.timeout or DEFAULT_LIFETIME
    if info.state == "paused":
        body.check(info.vcpus, info.memory)
        if body.memory is False and not info.without_memory:
            raise unsupported("leaving a saved memory out", "resume the sandbox, and pause it without memory")
        info = await box.resume(ResumeRequest(ttl=lifetime, timeout=WAIT))
        return json_response(describe(sandboxes, request, info), 201)
    if time.time() + lifetime > info.expires_at:
        box.renew(lifetime)
    return json_response(describe(sandboxes, request, info))


@routes.add("GET", "/v2/sandboxes", "/sandboxes")
async def list_sandboxes(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    query = request.query
    try:
        pairs = parse_qsl(query.get("metadata", ""), keep_blank_values=True, max_num_fields=MOST_PARAMETERS)
    except ValueError:
        raise LimitExceeded(f"the metadata filter has over {MOST_PARAMETERS} keys") from None
    # The SDK quotes each key and value twice.
    infos = await sandboxes.describe_all({unquote(key): unquote(value) for key, value in pairs})
    if states := query.get("state"):
        infos = [info for info in infos if info.state in states.split(",")]
    if reference := query.get("template"):
        template = await find_template(sandboxes.templates, reference)
        infos = [
            info for info in infos if info.template == (template.name if template else our_name(reference))
        ]
    if after := query.get("startedAfter"):
        try:
            moment = datetime.fromisoformat(after).astimezone(UTC)
        except (ValueError, OverflowError):
            raise InvalidRequest(f"startedAfter is not a time: {after!r}") from None
        # To the microsecond, as `startedAt` is.
        infos = [info for info in infos if datetime.fromtimestamp(info.created_at, UTC) >= moment]
    entries = [(info.created_at, info.id, _summary(sandboxes, info)) for info in infos]
    return page(request, entries, newest_first=query.get("order") != "asc")


@routes.add("GET", "/sandboxes/{id}")
async def get_info(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    return json_response(describe(sandboxes, request, sandbox_in_path(sandboxes, request).info))


@routes.add("GET", "/sandboxes/{id}/metrics")
async def get_metrics(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box = sandbox_in_path(sandboxes, request)
    try:
        start, end = int(request.query.get("start", 0)), int(request.query.get("end", 1 << 62))
    except ValueError:
        raise InvalidRequest("the start or the end is not a whole number of seconds") from None
    info = box.info
    samples = [] if info.state == "paused" else await box.usage()
    return json_response([_metric(info, it) for it in samples if start <= int(it.at) <= end])


def _metric(info: SandboxInfo, usage: Usage) -> dict[str, object]:
    return {
        "timestamp": timestamp(int(usage.at)),
        "timestampUnix": int(usage.at),
        "cpuCount": info.vcpus,
        "cpuUsedPct": round(100 * usage.cpus / info.vcpus, 2),
        "memUsed": usage.memory,
        "memTotal": info.memory,
        "memCache": usage.page_cache,
        "diskUsed": usage.disk,
        "diskTotal": usage.disk_size,
    }


@routes.add("DELETE", "/sandboxes/{id}")
async def kill(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    await sandboxes.destroy(sandbox_in_path(sandboxes, request).id)
    return web.Response(status=204)


@routes.add("POST", "/sandboxes/{id}/timeout")
async def set_timeout(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body = await read_body(request, Terms)
    lifetime = DEFAULT_LIFETIME if body.timeout is None else body.timeout
    sandbox_in_path(sandboxes, request).renew(max(lifetime, _AT_ONCE))
    return web.Response(status=204)


@routes.add("PUT", "/sandboxes/{id}/network")
async def update_network(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    policy = policy_of(await read_body(request, NetworkOptions), default_policy(sandboxes.host))
    await sandbox_in_path(sandboxes, request).set_network(policy)
    return web.Response(status=204)


def describe(
    sandboxes: Sandboxes, request: web.Request, info: SandboxInfo, env: Mapping[str, str] | None = None
) -> dict[str, object]:
    """`env` is for a sandbox that may be on another host."""
    api = sandboxes.host.config.api
    if env is None and info.state == "running":
        env = sandboxes.sandbox(info.id).env
    token, public = port_token(api.tokens, info.id), env is not None and _PRIVATE_VARIABLE not in env
    network = {"allowOut": info.network, "denyOut": ["0.0.0.0/0"]} if isinstance(info.network, list) else {}
    return _summary(sandboxes, info) | {
        "envdAccessToken": sandbox_token(api.tokens, info.id),
        "trafficAccessToken": token,
        "domain": PortAccess(token=token if public else None, domain=api.domain).suffix(request.host),
        "allowInternetAccess": info.network == "internet",
        "network": network,
        "lifecycle": {
            "onTimeout": "kill" if info.on_expiry == "destroy" else "pause",
            "autoResume": info.auto_resume,
        },
    }


def _summary(sandboxes: Sandboxes, info: SandboxInfo) -> dict[str, object]:
    box, name, disk = sandboxes.sandbox(info.id), their_name(info.template), info.disk
    with suppress(SandboxdError):  # only a running sandbox of this process tells these
        name, disk = box.env.get(TEMPLATE_VARIABLE) or name, box.recipe.disk
    return {
        "sandboxID": info.id,
        "templateID": name,
        "alias": name,
        "clientID": "sandboxd",
        "envdVersion": ENVD_VERSION,
        "startedAt": timestamp(info.created_at),
        "endAt": timestamp(info.expires_at),
        "state": info.state,
        "metadata": info.labels,
        "cpuCount": info.vcpus,
        "memoryMB": info.memory // MIB,
        "diskSizeMB": disk // MIB,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


async def _with_origin(templates: Templates, body: NewSandbox, request: CreateRequest) -> CreateRequest:
    """Add the template, image or checkpoint that the caller means."""
    reference = body.template
    # slime names no template, and puts its image under a key that its user chooses.
    images = [value for key, value in body.metadata.items() if key.rpartition("/")[2] == "image"]
    if reference == BASE and images:
        reference = images[0]
        if not (is_template_name(our_name(reference)) and await find_template(templates, reference)):
            return replace(request, image=reference)
    template = await find_template(templates, reference)
    if template is None:
        return replace(request, checkpoint=our_name(reference))
    if reference.endswith(build_id(template.name)) and template.state != "cold" and not template.key:
        raise Refusal(404, f"a finished build {reference!r} does not exist")
    named = BASE if our_name(reference) == BASE else their_name(template.name)
    return replace(request, template=template.name, env=request.env | {TEMPLATE_VARIABLE: named})
