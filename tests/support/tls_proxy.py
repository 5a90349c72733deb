"""TLS in front of a daemon, as an ingress would put it."""

import asyncio
import ssl
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

from sandboxd.streams import SocketStream, join


@contextmanager
def tls_proxy(url, certificate):
    """Gives the https URL that leads to `url`."""
    context, target = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), urlsplit(url)
    context.load_cert_chain(*certificate)

    async def serve(reader, writer):
        far = await asyncio.open_connection(target.hostname, target.port)
        await join(SocketStream(reader, writer), SocketStream(*far))

    with asyncio.Runner() as runner:
        server, done = runner.run(asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)), asyncio.Event()
        thread = threading.Thread(target=runner.get_loop().run_until_complete, args=(done.wait(),))
        thread.start()
        try:
            yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            runner.get_loop().call_soon_threadsafe(done.set)
            thread.join()
            server.close()
