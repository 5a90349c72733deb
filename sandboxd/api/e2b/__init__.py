"""E2B's API, for its unmodified SDK: the control calls, and those that it sends to `envd` in a sandbox."""

from sandboxd.api.e2b.front import E2bFront

__all__ = ["E2bFront"]
