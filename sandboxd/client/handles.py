"""What the sync and async handles of a sandbox have in common."""

import time

from sandboxd.model.sandbox import SandboxInfo

CHUNK = 1 << 18


class Leased:
    def __init__(self, info: SandboxInfo) -> None:
        #: As of the create, or the last `renew` or `refresh`.
        self.info = info

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def template(self) -> str:
        return self.info.template

    @property
    def labels(self) -> dict[str, str]:
        return self.info.labels

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {self.template!r}>"


def renewal_delay(info: SandboxInfo) -> float:
    """A third of what is left, so that two renewals may fail. The bounds cover a skewed clock."""
    return min(info.ttl, max(info.expires_at - time.time(), min(info.ttl / 2, 1.0))) / 3
