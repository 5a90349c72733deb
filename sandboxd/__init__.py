"""Recycled Firecracker microVMs for reinforcement-learning rollouts.

with Client() as client, client.create("python") as box:
    print(box.exec(["python3", "-c", "print(6 * 7)"]).stdout)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sandboxd.errors import (
    CheckpointNotFound,
    CommandNotFound,
    ConfigError,
    Conflict,
    DaemonUnavailable,
    FileError,
    FileNotFound,
    Forbidden,
    HostError,
    HostOverloaded,
    InvalidRequest,
    LimitExceeded,
    NodeLost,
    NotFound,
    PortClosed,
    SandboxCrashed,
    SandboxdError,
    SandboxLost,
    SandboxNotFound,
    SandboxPaused,
    TemplateError,
    TemplateNotFound,
    Unauthorized,
)
from sandboxd.version import __version__

if TYPE_CHECKING:
    from sandboxd.client.aio import AsyncClient, AsyncCommand, AsyncGroup, AsyncSandbox
    from sandboxd.client.cases import Case
    from sandboxd.client.sync import Client, Command, Group, Sandbox
    from sandboxd.model.cases import CaseResult, CasesResult
    from sandboxd.model.command import ExecResult, Output
    from sandboxd.model.sandbox import SandboxInfo
    from sandboxd.model.template import Recipe, Step

# Loaded on first use: the launcher lives in this package and must stay small, and aiohttp is slow to import.
_LAZY = {
    "client.aio": ("AsyncClient", "AsyncCommand", "AsyncGroup", "AsyncSandbox"),
    "client.cases": ("Case",),
    "client.sync": ("Client", "Command", "Group", "Sandbox"),
    "model.cases": ("CaseResult", "CasesResult"),
    "model.command": ("ExecResult", "Output"),
    "model.sandbox": ("SandboxInfo",),
    "model.template": ("Recipe", "Step"),
}

__all__ = [
    "AsyncClient", "AsyncCommand", "AsyncGroup", "AsyncSandbox", "Case", "CaseResult", "CasesResult",
    "CheckpointNotFound", "Client", "Command",
    "CommandNotFound",
    "ConfigError", "Conflict", "DaemonUnavailable", "ExecResult", "FileError", "FileNotFound", "Forbidden",
    "Group", "HostError", "HostOverloaded", "InvalidRequest", "LimitExceeded", "NodeLost", "NotFound",
    "Output", "PortClosed", "Recipe",
    "Sandbox", "SandboxCrashed", "SandboxInfo", "SandboxLost", "SandboxNotFound", "SandboxPaused",
    "SandboxdError",
    "Step", "TemplateError", "TemplateNotFound", "Unauthorized", "__version__",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"sandboxd.{module}"), name)
    raise AttributeError(f"module 'sandboxd' has no attribute {name!r}")
