"""HTTP to other daemons."""

import os
import ssl
from collections.abc import Callable, Mapping

import aiohttp
from yarl import URL

from sandboxd.client.aio_transport import tcp_socket
from sandboxd.config import Config
from sandboxd.errors import ConfigError
from sandboxd.model.ports import LONGEST_HEADER
from sandboxd.service import Body

#: Nothing was sent.
NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
BROKEN = (aiohttp.ClientError, OSError)
#: Seconds without an answer, after which what another host could do is not left waiting for this one.
SILENCE = 5.0


def describe(error: BaseException) -> str:
    cause = getattr(error, "certificate_error", None) or getattr(error, "os_error", error)
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed: {getattr(cause, 'verify_message', None) or cause.reason or cause}"
    if isinstance(cause, TimeoutError):
        return "it did not answer in time"
    number = getattr(cause, "errno", None)
    return os.strerror(number) if number and number > 0 else str(cause) or type(cause).__name__


class Link:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        try:
            tls = ssl.create_default_context(cafile=config().api.tls_ca)
        except OSError as error:
            raise ConfigError(
                f"cannot load api.tls_ca, {config().api.tls_ca}: {describe(error)}", "give a PEM file"
            ) from None
        self._session = aiohttp.ClientSession(
            # Any bound would let waiting creates block the destroys that they wait for.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=tcp_socket),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=SILENCE),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_field_size=LONGEST_HEADER,
        )

    async def request(
        self, url: str, method: str, target: str, headers: Mapping[str, str], body: Body = None
    ) -> aiohttp.ClientResponse:
        config = self._config()
        # An address from DNS must prove that it is the name that was looked up.
        by_name = config.fleet.dns if url.startswith("https:") and url not in config.fleet.peers else None
        return await self._session.request(
            method,
            URL(url + target, encoded=True),
            headers={"Authorization": f"Bearer {config.api.tokens.admin}", **headers},
            data=body,
            allow_redirects=False,
            server_hostname=by_name and by_name.rstrip("."),
        )

    async def close(self) -> None:
        await self._session.close()
