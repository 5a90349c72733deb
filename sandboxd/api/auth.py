"""Which token may call what."""

import hashlib
import hmac
from collections.abc import Mapping
from typing import Literal

from sandboxd.config.schema import Tokens
from sandboxd.errors import Forbidden, Unauthorized

#: The least token that a route takes. `own` is the token of the one sandbox that the call is about.
Scope = Literal["open", "own", "run_code", "sandboxes", "admin"]
_RANKS: tuple[Scope, ...] = ("run_code", "sandboxes", "admin")


def sandbox_token(tokens: Tokens, sandbox_id: str) -> str | None:
    """Derived, so that it outlives a restart, and ends when the token behind it is changed."""
    if secret := tokens.sandboxes or tokens.admin:
        return hmac.new(secret.encode(), sandbox_id.encode(errors="replace"), hashlib.sha256).hexdigest()
    return None


def port_token(tokens: Tokens, sandbox_id: str) -> str | None:
    """Opens the sandbox's ports alone, since it travels in URLs. It fits in a label of a host name."""
    if token := sandbox_token(tokens, sandbox_id):
        return hmac.new(token.encode(), b"ports", hashlib.sha256).hexdigest()[:32]
    return None


def matches(given: str, token: str | None) -> bool:
    return bool(token) and hmac.compare_digest(given.encode(errors="replace"), (token or "").encode())


def require(tokens: Tokens, scope: Scope, given: Mapping[str, Scope], hint: str) -> None:
    """`given` has each token of the request, with the widest scope that it may open from where it stands."""
    held = [
        rank
        for token, widest in given.items()
        for rank in _RANKS[: _RANKS.index(widest) + 1]
        if matches(token, getattr(tokens, rank)) or (rank == "admin" and matches(token, tokens.other_admin))
    ]
    if any(_RANKS.index(rank) >= _RANKS.index(scope) for rank in held):
        return
    if "sandboxes" in held:
        raise Forbidden("this call needs the admin token", hint)
    raise Unauthorized("the token is wrong" if any(given) else "a token is required", hint)
