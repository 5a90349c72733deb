"""A template's build, told on stderr while the user waits for it."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from sandboxd.cli import output
from sandboxd.client import calls
from sandboxd.client.sync import Client
from sandboxd.errors import SandboxdError
from sandboxd.model.template import TemplateInfo

_POLL = 0.1
# A create that is quicker costs no further request.
_QUIET = 0.5
# Between two lines that differ only in how far a transfer has come.
_COUNTING = 2.0


class _Steps:
    def __init__(self) -> None:
        self._began = self._shown_at = time.monotonic()
        self._shown = ""

    def show(self, step: str | None) -> None:
        now = time.monotonic()
        if not step or step == self._shown:
            return
        if _kind(step) != _kind(self._shown) or now - self._shown_at >= _COUNTING:
            output.note(f"[{now - self._began:.1f} s] {step}")
            self._shown, self._shown_at = step, now


def _kind(step: str) -> str:
    """Layers are fetched and converted at once, so the verb may change back and forth within one step."""
    return "layers" if re.match(r"(fetching|converting) \d+ of \d+ layers", step) else step


def follow_build(client: Client, info: TemplateInfo) -> TemplateInfo:
    steps = _Steps()
    while not calls.built(info):
        steps.show(info.detail)
        time.sleep(_POLL)
        info = client.template(info.name)
    return info


@contextmanager
def showing_build(client: Client, template: str | None) -> Iterator[None]:
    """Around a create that may have to wait for this template or image. None shows nothing."""
    steps, over, printing = _Steps(), threading.Event(), threading.Lock()

    def watch(name: str, context: click.Context) -> None:
        # The create reports whatever is wrong.
        with context.scope(cleanup=False), suppress(SandboxdError):
            while not over.wait(_QUIET):
                step = client.template(name).detail
                with printing:
                    steps.show(None if over.is_set() else step)

    if template is not None:
        threading.Thread(target=watch, args=(template, click.get_current_context()), daemon=True).start()
    try:
        yield
    finally:
        with printing:
            over.set()
