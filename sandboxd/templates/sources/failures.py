"""What a registry's refusal or a broken connection means, and whether another try may help."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import aiohttp
import msgspec
from aiohttp import ClientResponse
from msgspec import Struct

from sandboxd.model.units import MIB, format_size

_PASSING = (408, 429, 500, 502, 503, 504)
_LOG_IN = "check the name, and `docker login` as the daemon's user or images.auth_file"


@dataclass
class Failure(Exception):
    """A `passing` one may be gone at the next try, which the registry wants `retry_after` seconds later."""

    cause: str
    fix: str | None = None
    passing: bool = False
    retry_after: float = 0.0


class _Complaint(Struct):
    code: str = ""
    message: str = ""


class _Complaints(Struct):
    errors: list[_Complaint]


async def read_body(response: ClientResponse, limit: int) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise Failure(f"the registry's reply is over {format_size(limit)}")
    return bytes(body)


async def refusal(response: ClientResponse) -> Failure:
    cause = f"{response.url.host} answered {response.status} {response.reason or ''}".rstrip()
    with suppress(Failure, msgspec.DecodeError, ValueError, RecursionError):
        errors = msgspec.json.decode(await read_body(response, MIB), type=_Complaints).errors
        cause += ": " + ", ".join(it.message or it.code for it in errors)
    cause = "".join(it if it.isprintable() else " " for it in cause[:400])
    if response.status in _PASSING:
        return Failure(cause, passing=True, retry_after=_seconds(response.headers.get("Retry-After", "0")))
    return Failure(cause, _LOG_IN if response.status in (401, 403) else None)


def _seconds(retry_after: str) -> float:
    with suppress(ValueError, OverflowError):
        if retry_after.isdecimal():
            return float(retry_after[:9])
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0


def broken(error: Exception) -> Failure:
    """Never the error's own text where that holds a URL, which may be signed or have a proxy's password."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(error.certificate_error, "verify_message", "it is not valid")
            fix = "put its authority's certificate in /etc/containers/certs.d/REGISTRY/ca.crt"
            return Failure(f"the certificate of {error.host} is not trusted: {cause}", fix)
        case aiohttp.ClientSSLError():
            fix = "if it has no TLS, mark it `insecure` in /etc/containers/registries.conf"
            return Failure(f"no TLS connection to {error.host}: {error.strerror}", fix)
        case aiohttp.ClientConnectorError():
            number = error.errno or 0  # a resolver's is negative
            cause = os.strerror(number) if number > 0 else error.strerror or "it hung up"
            return Failure(f"cannot reach {error.host}:{error.port}: {cause.lower()}", passing=True)
        case aiohttp.ClientHttpProxyError():
            return Failure(f"the proxy answered {error.status}", passing=error.status in _PASSING)
        case aiohttp.InvalidURL():
            return Failure("the address of the registry or of its proxy is not valid")
        case TimeoutError():
            return Failure("the registry does not answer", passing=True)
    return Failure("the connection to the registry was cut", passing=True)
