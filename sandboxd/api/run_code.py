"""SandboxFusion's `POST /run_code`. Its callers score every failure as a failed test, but try 504 again."""

import asyncio
import json
import math
import re
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web

from sandboxd.api.auth import Scope, require
from sandboxd.api.bodies import json_response, parse_labels
from sandboxd.api.front import Endpoint, Front
from sandboxd.api.intake import read_json
from sandboxd.api.replies import output_response
from sandboxd.background import as_error
from sandboxd.config.schema import Tokens
from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxdError, Unauthorized
from sandboxd.host import journal
from sandboxd.model.fleet import WAITED_HEADER
from sandboxd.model.program import TRY_AGAIN, Program, ProgramResult
from sandboxd.model.sandbox import Labels
from sandboxd.model.text import sendable
from sandboxd.service import Sandboxes, Submission

# verl hangs up 10 s after the sum of its two time-outs.
_PATIENCE = 7.0
_TIMEOUT = re.compile(rb'"(compile|run)_timeout": ?([0-9]{1,5})')
# struct tcp_info, up to tcpi_last_data_recv.
_TCP_INFO = struct.Struct("52xI")


class RunCodeFront(Front):
    def endpoints(self) -> Iterable[Endpoint]:
        return [Endpoint("POST", "/run_code", "run_code", self._serve, in_any_worker=True)]

    def authorise(self, request: web.Request, scope: Scope, tokens: Tokens) -> None:
        in_header = request.headers.get("Authorization", "").partition(" ")[2].strip()
        # Clients log URLs, so a token with more rights is not taken there.
        given: dict[str, Scope] = {request.query.get("token", ""): "run_code", in_header: "admin"}
        require(tokens, scope, given, "end the URL with ?token= and the value of api.tokens.run_code")

    async def refuse(self, request: web.Request, scope: Scope, error: Exception) -> web.StreamResponse:
        error = as_error(error)
        status, message = (
            (504, f"{TRY_AGAIN}{error}") if error.origin == "host" else (error.status, str(error))
        )
        response = json_response(ProgramResult(status="SandboxError", message=sendable(message)), status)
        if isinstance(error, DaemonUnavailable):  # the next try must reach the next daemon
            response.force_close()
        elif not isinstance(error, Unauthorized):  # which anybody can cause
            event = "run_code_deferred" if status == 504 else "run_code_refused"
            labels = None
            with suppress(InvalidRequest):
                labels = _labels(request)
            journal.log("warning", event, f"/run_code answered {status}: {error}", labels=labels)
        return response

    async def _serve(self, sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        self.unanswered += 1
        try:
            arrived = asyncio.get_running_loop().time() - _seconds_unread(request) - _waited(request)
            labels = _labels(request)
            program = read_program(await read_json(request, deadline=partial(_deadline_in, arrived)))
            deadline = arrived + program.compile_timeout + program.run_timeout + _PATIENCE
            submission = Submission(program, labels, arrived, deadline)
            return await output_response(request, lambda _: sandboxes.run_program(submission))
        finally:
            self.unanswered -= 1


def read_program(body: bytes) -> Program:
    try:
        # Not msgspec's parser, which refuses the lone surrogates that a model's text may hold.
        program = msgspec.convert(json.loads(body), Program, strict=False)
        "".join((program.language, *program.files, *program.fetch_files)).encode()  # names may hold none
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"bad request: {str(error)[:500]}") from None
    program.code = program.code.encode(errors="replace").decode()
    program.stdin = program.stdin and program.stdin.encode(errors="replace").decode()
    return program


def _deadline_in(arrived: float, start: bytes) -> float:
    """From the start of a body that waits for memory. verl writes its time-outs first."""
    return arrived + _PATIENCE + sum(map(float, dict(_TIMEOUT.findall(start[:1024])).values()))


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
