"""One request to a registry: its scheme, its login and its redirects."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp import ClientResponse
from msgspec import Struct
from yarl import URL

from sandboxd.backends.base import Site
from sandboxd.model.units import MIB
from sandboxd.recent import Recent
from sandboxd.templates.sources.credentials import find_credentials
from sandboxd.templates.sources.failures import Failure, broken, read_body, refusal
from sandboxd.templates.sources.locations import Location, proxy, tls
from sandboxd.version import __version__

_HOSTS = {"docker.io": "registry-1.docker.io"}
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
# An expired login gets 403 from some registries, and a private repository 404 from others.
_MAYBE_STALE = (401, 403, 404)
_PARAMETER = re.compile(r'(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))')
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=120)
_REMEMBERED = 1024

#: Gives a request's body anew for each try.
Body = Callable[[], bytes | Mapping[str, str] | AsyncIterable[bytes]]


@dataclass
class _Host:
    """What a registry has shown of itself, which saves the next repository two round trips."""

    scheme: str = "https"
    challenge: str = ""
    #: A credential helper that hangs must not take all of the daemon's threads.
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _Access:
    """To one repository."""

    authorization: str | None = None
    logging_in: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Token(Struct):
    token: str | None = None
    access_token: str | None = None


class Registries:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._session: aiohttp.ClientSession | None = None
        self._hosts: Recent[tuple[str, bool], _Host] = Recent(_REMEMBERED)
        self._access: Recent[Location, _Access] = Recent(_REMEMBERED)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    @asynccontextmanager
    async def request(
        self,
        method: str,
        location: Location,
        path: str | URL,
        headers: Mapping[str, str],
        body: Body | None = None,
    ) -> AsyncIterator[ClientResponse]:
        """A good reply from under /v2/REPOSITORY/ or an upload's URL. Raises Failure, also if it is cut."""
        key = location.registry, location.insecure
        host = self._hosts.get(key) or self._hosts.put(key, _Host())
        try:
            async with await self._authorized(method, location, host, path, headers, body) as response:
                if response.status not in ((200, 206) if method in ("GET", "HEAD") else (201, 202)):
                    host.scheme = "https" if response.status == 400 else host.scheme
                    raise await refusal(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            host.scheme = "https"  # this and a 400 are how it shows that a registry has taken up TLS
            raise broken(error) from None

    async def _authorized(
        self,
        method: str,
        location: Location,
        host: _Host,
        path: str | URL,
        headers: Mapping[str, str],
        body: Body | None,
    ) -> ClientResponse:
        access = self._access.get(location) or self._access.put(location, _Access())
        context = await asyncio.to_thread(tls, location)

        async def renew(refused: str | None) -> None:
            async with access.logging_in:  # layers that fail together share one new token
                if access.authorization == refused:
                    access.authorization = await self._log_in(location, host, context)

        fresh = False
        if host.challenge and not access.authorization:
            with suppress(Failure, aiohttp.ClientError, TimeoutError):  # its challenge may have changed
                await renew(None)
                fresh = True
        while True:
            used = access.authorization
            response, origin = await self._first_hop(
                method, location, host, path, headers, used, context, body
            )
            # Whoever a registry redirects to has no say in where its credentials go.
            ours = response.url.origin() == origin
            challenge = _challenge(response) if ours and response.status == 401 else ""
            stale = ours and response.status in _MAYBE_STALE and host.challenge
            if fresh or not (challenge or stale):
                host.challenge = challenge or host.challenge
                return response
            response.release()
            host.challenge, fresh = challenge or host.challenge, True
            await renew(used)

    async def _first_hop(
        self,
        method: str,
        location: Location,
        host: _Host,
        path: str | URL,
        headers: Mapping[str, str],
        authorization: str | None,
        context: ssl.SSLContext | bool,
        body: Body | None,
    ) -> tuple[ClientResponse, URL]:
        """Only a try shows whether an insecure registry speaks TLS."""
        registry = _HOSTS.get(location.registry, location.registry)
        if isinstance(path, URL):
            origin = _url(f"{host.scheme}://{registry}").origin()
            authorization = authorization if path.origin() == origin else None
            return await self._follow(method, path, headers, authorization, context, body), origin
        address = f"{registry}/v2/{location.repository}/{path}"
        schemes = ["https", "http"] if location.insecure else ["https"]
        schemes.sort(key=lambda scheme: scheme != host.scheme)
        while True:
            url = _url(f"{(scheme := schemes.pop(0))}://{address}")
            try:
                response = await self._follow(method, url, headers, authorization, context, body)
            except (
                aiohttp.ClientConnectorError,
                aiohttp.ConnectionTimeoutError,
                aiohttp.ClientHttpProxyError,
            ):
                if not schemes:
                    raise
            else:
                host.scheme = scheme
                return response, url.origin()

    async def _follow(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        authorization: str | None,
        context: ssl.SSLContext | bool,
        body: Body | None = None,
    ) -> ClientResponse:
        """Redirects are followed here, since each hop has its own proxy."""
        self._session = self._session or _new_session()
        origin = url.origin()
        for _ in range(_MOST_REDIRECTS):
            secret = {"Authorization": authorization} if authorization and url.origin() == origin else {}
            response = await self._session.request(
                method,
                url,
                headers={**headers, **secret},
                data=body() if body else None,
                ssl=context,
                proxy=proxy(url),
                allow_redirects=False,
            )
            if body or response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            url = _url(response.headers["Location"], url)
        raise Failure("the registry redirects without end")

    async def _log_in(self, location: Location, host: _Host, context: ssl.SSLContext | bool) -> str | None:
        """The Authorization header that answers its challenge."""
        challenge, auth_file = host.challenge, self._site.config.images.auth_file
        async with host.asking:
            credentials = await asyncio.to_thread(find_credentials, location, auth_file)
        basic = credentials.basic if credentials and credentials.user else None
        if not challenge.lower().startswith("bearer"):
            return basic
        said = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(challenge)}
        realm = _url(said.get("realm", ""))
        if credentials and realm.scheme != "https" and not location.insecure:
            raise Failure(f"the registry wants its credentials sent to {realm.origin()}, without TLS")
        asked = {"scope": f"repository:{location.repository}:{'pull,push' if location.to_push else 'pull'}"}
        asked |= {"service": said["service"]} if "service" in said else {}
        if credentials and credentials.identity_token:
            asked |= {"grant_type": "refresh_token", "refresh_token": credentials.identity_token}
            sent = self._follow("POST", realm, {}, None, context, lambda: asked | {"client_id": "sandboxd"})
        else:
            asked |= {"account": credentials.user} if credentials else {}
            sent = self._follow("GET", realm.update_query(asked), {}, basic, context)
        async with await sent as response:
            if response.status != 200:
                raise await refusal(response)
            with suppress(msgspec.DecodeError, ValueError):
                answer = msgspec.json.decode(await read_body(response, MIB), type=_Token)
                if re.fullmatch("[!-~]+", token := answer.token or answer.access_token or ""):
                    return f"Bearer {token}"
        raise Failure(f"{realm.origin()} gave no token")


def upload_url(response: ClientResponse, digest: str, location: Location) -> URL:
    """Where to put a blob, by the reply that began its upload."""
    if not (text := response.headers.get("Location")):
        raise Failure("the registry does not say where to upload")
    url = _url(f"{text}{'&' if '?' in text else '?'}digest={digest}", response.url)
    if url.scheme != "https" and not location.insecure:
        raise Failure(f"the registry wants the upload sent to {url.origin()}, without TLS")
    return url


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"User-Agent": f"sandboxd/{__version__}", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=_TIMEOUT,
        auto_decompress=False,
        read_bufsize=MIB,
        max_field_size=64 << 10,  # a signed URL can be long
    )


def _url(text: str, base: URL | None = None) -> URL:
    """Left as it is written, since quoting it anew would break a signed one."""
    with suppress(ValueError):
        url = (base or URL()).join(URL(text, encoded=True))
        if url.scheme in ("http", "https") and url.host and url.port and text.isascii():
            return url.with_user(None)
    raise Failure(f"{text.partition('?')[0][:200]!r} is no address on the web")


def _challenge(response: ClientResponse) -> str:
    offered = response.headers.getall("WWW-Authenticate", [])
    return min(offered, key=lambda it: not it.lower().startswith("bearer"), default="")
