"""The TCP listener's certificate, which may be renewed under a running daemon."""

import ssl
import time
from contextlib import suppress
from pathlib import Path

from sandboxd.errors import ConfigError
from sandboxd.host import journal
from sandboxd.host.files import file_identity

_LOOK_EVERY = 1.0


class Certificate:
    def __init__(self, cert: Path, key: Path) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = cert, key
        self._next_look = 0.0
        self._identity = self._identify()
        self._load(self.context)

    def refresh(self) -> None:
        """A pair that does not load, as when only one file is new so far, leaves the old one in use."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _LOOK_EVERY
        if (identity := self._identify()) != self._identity:
            self._identity = identity
            try:
                self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # a failure spoils the context
                self._load(self.context)
            except ConfigError as error:
                journal.log("error", "bad_certificate", f"{error.message} (the old one stays in use)")

    def _identify(self) -> list[str]:
        with suppress(OSError):
            return [file_identity(path) for path in self._files]
        return []

    def _load(self, context: ssl.SSLContext) -> None:
        cert, key = self._files
        try:
            context.load_cert_chain(cert, key, password="")  # without one, OpenSSL would prompt
        except OSError as error:
            cause = error.strerror
            if isinstance(error, ssl.SSLError):
                mismatch = "MISMATCH" in (error.reason or "")
                cause = "the key is not the certificate's" if mismatch else "they are not such files"
            raise ConfigError(
                f"cannot load api.tls_cert and api.tls_key ({cert}, {key}): {cause}",
                "give a PEM certificate, and its key with no passphrase",
            ) from None
