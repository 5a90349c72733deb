"""The route. Its callers score every failure as a failed test, except 504, which they try again."""

import asyncio
import hashlib
import hmac
import math
import socket
import struct
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web

from sandboxd.api.relay import fleet_for
from sandboxd.api.routes import json_response, parse_labels, read_bytes
from sandboxd.api.run_code.program import Program, Reply, choose, read_program
from sandboxd.api.run_code.runs import Runs
from sandboxd.api.run_code.spread import WAITED_HEADER, Spread, short_key
from sandboxd.background import as_error
from sandboxd.config.languages import all_languages
from sandboxd.engine import Engine
from sandboxd.errors import InvalidRequest, SandboxdError, Unauthorized
from sandboxd.fleet import Fleet
from sandboxd.host import journal
from sandboxd.model.sandbox import Labels

# verl hangs up 10 s after the sum of its two time-outs.
_PATIENCE = 7.0
# Outlasts a caller's three tries. It only matters if the daemon is killed.
_TTL_IN_PATIENCES = 4
_STOPPING = "the daemon is restarting"
# struct tcp_info, up to tcpi_last_data_recv.
_TCP_INFO = struct.Struct("52xI")


class RunCodeFront:
    def __init__(self, engine: Engine, fleet: Fleet | None) -> None:
        self._engine = engine
        self._runs = Runs(engine)
        self._fleet = fleet
        self._spread = Spread(fleet) if fleet else None
        if fleet:
            fleet.parked = lambda: map(short_key, self._runs.parked())
        self._stopping = False
        #: Requests that have no answer yet.
        self.pending = 0
        engine.counters.update(run_code_requests=0, run_code_retries=0, run_code_deferred=0)

    def add_routes(self, app: web.Application, *, trusted: bool) -> None:
        app.router.add_post("/run_code", partial(self._handle, trusted))

    async def stop(self) -> None:
        """From here on, every request is told to try again."""
        self._stopping = True
        if self._spread:
            self._spread.stop()
        await self._runs.close()

    async def _handle(self, trusted: bool, request: web.Request) -> web.Response:
        self.pending += 1
        try:
            if not trusted:
                self._authorise(request)
            return await self._serve(request)
        except Unauthorized as refusal:  # not logged, since anybody can cause it
            return _failure(str(refusal), refusal.status)
        except Exception as failure:
            error = as_error(failure)
            if error.status >= 500:
                return self._defer(str(error))
            journal.log("warning", "run_code_refused", f"/run_code refused a request: {error}")
            return _failure(str(error), error.status)
        finally:
            self.pending -= 1

    def _authorise(self, request: web.Request) -> None:
        tokens = self._engine.config.api.tokens
        in_url = request.query.get("token", "")
        in_header = request.headers.get("Authorization", "").partition(" ")[2].strip()
        # Clients log URLs, so a token with more rights is not taken there.
        allowed = [(in_url, tokens.run_code)]
        allowed += [(in_header, token) for token in (tokens.run_code, tokens.sandboxes, tokens.admin)]
        if not any(
            t and hmac.compare_digest(given.encode(errors="replace"), t.encode()) for given, t in allowed
        ):
            cause = "the token is wrong" if in_url or in_header else "a token is required"
            raise Unauthorized(cause, "end the URL with ?token= and the value of api.tokens.run_code")

    async def _serve(self, request: web.Request) -> web.Response:
        arrived = asyncio.get_running_loop().time() - _seconds_unread(request)
        body = await read_bytes(request)
        if self._stopping:
            return self._defer(_STOPPING)
        program, labels = read_program(body), _labels(request)
        patience = program.compile_timeout + program.run_timeout + _PATIENCE
        key = hashlib.sha256(msgspec.json.encode(labels) + body).digest()
        if self._spread is None:
            return await self._run(program, labels, key, arrived, patience)
        language = all_languages(self._engine.config.run_code.languages).get(program.language)

        async def here() -> web.Response:
            if self._fleet and language:
                await self._fleet.recipes.install(language.template)
            if self._stopping:
                return self._defer(_STOPPING)
            return await self._run(program, labels, key, arrived - _waited(request), patience)

        if not (language and fleet_for(request)):
            return await here()
        period = arrived, arrived + patience
        response = await self._spread.run(language.template, key, body, labels, period, here)
        if response is None:
            return self._defer(_STOPPING if self._stopping else "no node of the fleet has answered")
        return response

    async def _run(
        self, program: Program, labels: dict[str, str], key: bytes, arrived: float, patience: float
    ) -> web.Response:
        choose(self._engine, program)  # a request that can never run does not stand in line
        self._engine.counters["run_code_requests"] += 1
        run = self._runs.join(key, program, labels, _TTL_IN_PATIENCES * patience)
        try:
            await asyncio.wait([run.task], timeout=arrived + patience - asyncio.get_running_loop().time())
        except asyncio.CancelledError:
            run.task.cancel()
            raise
        if not run.task.done():
            self._runs.park(run)
            return self._defer(run.delay)
        return self._defer(_STOPPING) if run.task.cancelled() else json_response(run.task.result())

    def _defer(self, cause: str) -> web.Response:
        self._engine.counters["run_code_deferred"] += 1
        if cause != _STOPPING:
            journal.log("warning", "run_code_deferred", f"/run_code answered 504: {cause}")
        response = _failure(f"no result in time, so send the request again: {cause}", 504)
        if self._stopping:
            response.force_close()
        return response


def _failure(message: str, status: int) -> web.Response:
    message = message.encode(errors="backslashreplace").decode()
    return json_response(Reply(status="SandboxError", message=message), status)


def _labels(request: web.Request) -> dict[str, str]:
    # Not named, since a slip of the pen may have put the token there.
    if request.query.keys() - {"token", "label"}:
        raise InvalidRequest("the URL has an unknown query parameter", "write ?token=TOKEN&label=KEY=VALUE")
    try:
        return msgspec.convert(parse_labels(request.query.getall("label", [])), Labels)
    except (SandboxdError, ValueError):
        raise InvalidRequest("the URL has a bad label", "write label=KEY=VALUE, once for each key") from None


def _waited(request: web.Request) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(request.headers.get(WAITED_HEADER, 0))) < math.inf:
            return seconds
    return 0.0


def _seconds_unread(request: web.Request) -> float:
    """The caller's clock also ran while its request lay in the listening socket, during a restart."""
    sock = request.transport.get_extra_info("socket") if request.transport else None
    with suppress(OSError):
        if sock and sock.family != socket.AF_UNIX:
            return (
                int(_TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))[0])
                / 1000
            )
    return 0.0
