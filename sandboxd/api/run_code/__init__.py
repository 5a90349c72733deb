"""SandboxFusion's `POST /run_code`: each program in a sandbox of its own."""

from sandboxd.api.run_code.front import RunCodeFront

__all__ = ["RunCodeFront"]
