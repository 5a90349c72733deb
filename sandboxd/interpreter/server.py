"""The HTTP API that e2b-code-interpreter calls, on Jupyter kernels. It returns once it serves."""

import asyncio
import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from contexts import Context, kernel_for
from tornado import web

PORT = 49999
HOME = "/home/user"
#: The daemon puts the sandbox's variables here, since this server started before the sandbox had any.
VARIABLES = Path("/dev/shm/.sandboxd-variables.json")
_RESULT_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "sandboxd/data": "data",
    "sandboxd/chart": "chart",
}

contexts: dict[str, Context] = {}
#: The id of the context in which a cell runs that names only its language.
defaults: dict[str, str] = {}
_making_default = asyncio.Lock()


async def open_context(language: str, cwd: str) -> str:
    try:
        os.makedirs(cwd, exist_ok=True)
        context = await Context.start(kernel_for(language), language, cwd)
    except (LookupError, OSError, RuntimeError) as error:
        raise web.HTTPError(400, "%s", error) from None
    contexts[context_id := str(uuid.uuid4())] = context
    return context_id


async def default_context(language: str) -> Context:
    async with _making_default:
        if defaults.get(language) not in contexts:
            defaults[language] = await open_context(language, HOME)
        return contexts[defaults[language]]


def find(context_id: str) -> Context:
    if context_id not in contexts:
        raise web.HTTPError(404, "there is no context %r", context_id)
    return contexts[context_id]


def describe(context_id: str) -> dict[str, str]:
    return {"id": context_id, "language": contexts[context_id].language, "cwd": contexts[context_id].cwd}


def event_of(kind: str, content: dict[str, Any]) -> dict[str, Any] | None:
    """A kernel's message, in the client's form."""
    match kind:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "error":
            trace = "\n".join(content["traceback"])
            return {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": trace}
        case "execute_result" | "display_data":
            data = content["data"]
            result = {field: data.pop(mime) for mime, field in _RESULT_FIELDS.items() if mime in data}
            text = result.get("text", "")
            if len(text) > 1 and text[0] == text[-1] in "'\"":  # the client expects a string without quotes
                result["text"] = text[1:-1]
            return {"type": "result", "is_main_result": kind == "execute_result", "extra": data, **result}
    return None


class Handler(web.RequestHandler):
    def field(self, name: str, kind: type) -> Any:
        with suppress(ValueError, AttributeError):
            value = json.loads(self.request.body or "{}").get(name)
            if value is None or isinstance(value, kind):
                return value
        raise web.HTTPError(400, "the body is not JSON in which %r is a %s", name, kind.__name__)

    def language(self) -> str:
        return str(self.field("language", str) or "python").strip().lower()

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        said = isinstance(error, web.HTTPError) and error.log_message
        self.finish(said % error.args if said else repr(error))


class Execute(Handler):
    def initialize(self) -> None:
        self._hung_up: asyncio.Future[None] = asyncio.Future()

    async def post(self) -> None:
        code, context_id = self.field("code", str) or "", self.field("context_id", str)
        context = find(context_id) if context_id else await default_context(self.language())
        for_good = {}
        with suppress(OSError, ValueError):
            for_good = json.loads(VARIABLES.read_bytes())
        for_cell = {name: str(value) for name, value in (self.field("env_vars", dict) or {}).items()}
        self.set_header("Content-Type", "application/x-ndjson")
        self.flush()
        await context.run(code, for_good, for_cell, self._tell, self._hung_up)

    async def _tell(self, kind: str, content: dict[str, Any]) -> None:
        if event := event_of(kind, content):
            self.write(json.dumps(event) + "\n")
            await self.flush()

    def on_connection_close(self) -> None:
        """Hanging up is how the client times a cell out."""
        self._hung_up.cancel()


class Contexts(Handler):
    def get(self) -> None:
        self.finish(json.dumps([describe(context_id) for context_id in contexts]))

    async def post(self) -> None:
        self.finish(describe(await open_context(self.language(), self.field("cwd", str) or HOME)))


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        context = find(context_id)
        del contexts[context_id]
        await context.close()


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await find(context_id).restart()


async def serve(ready: int) -> None:
    await (await default_context("python")).warm_up()
    routes: Any = [
        ("/execute", Execute),
        ("/contexts", Contexts),
        ("/contexts/([^/]+)", OneContext),
        ("/contexts/([^/]+)/restart", Restart),
    ]
    web.Application(routes).listen(PORT, "127.0.0.1")
    os.write(ready, b"!")
    await asyncio.Event().wait()


if __name__ == "__main__":
    waiting, telling = os.pipe()
    if os.fork():
        os.close(telling)
        os._exit(not os.read(waiting, 1))
    os.setsid()
    asyncio.run(serve(telling))
