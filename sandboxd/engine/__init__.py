"""All policy: admission, the pool, leases, commands and recovery."""

from sandboxd.engine.engine import Engine, open_engine

__all__ = ["Engine", "open_engine"]
