"""The API's description, made from the routes themselves."""

import inspect
from collections.abc import Iterable
from typing import Any

import msgspec

from sandboxd.api.v1.routes import Route
from sandboxd.model.status import ErrorBody
from sandboxd.version import __version__

_JSON = "application/json"


def describe_api(routes: Iterable[Route]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def schema(kind: Any) -> dict[str, Any]:
        (own,), named = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(named)
        return dict(own)

    def operation(entry: Route) -> dict[str, Any]:
        if entry.gives:
            success: dict[str, Any] = {"200": {"description": "Done.", "content": {entry.gives: {}}}}
        elif entry.reply is type(None):
            success = {"204": {"description": "Done."}}
        else:
            success = {"200": {"description": "Done.", "content": {_JSON: {"schema": schema(entry.reply)}}}}
        failure = {"description": "A typed error.", "content": {_JSON: {"schema": schema(ErrorBody)}}}
        summary, _, description = (inspect.getdoc(entry.handler) or "").partition("\n\n")
        described = {
            "operationId": entry.handler.__name__,
            "summary": summary,
            "description": description + (" Needs the admin token." if entry.scope == "admin" else ""),
            "security": [] if entry.scope == "open" else [{"token": []}],
            "parameters": [
                *(
                    {"name": name, "in": "path", "required": True, "schema": schema(str)}
                    for name in entry.path_names
                ),
                *(
                    {"name": p.name, "in": "query", "required": p.required, "schema": schema(p.type)}
                    for p in entry.query.values()
                ),
            ],
            "responses": {**success, "default": failure},
        }
        if entry.body:
            described["requestBody"] = {"required": True, "content": {_JSON: {"schema": schema(entry.body)}}}
        elif entry.takes:
            described["requestBody"] = {
                "content": {entry.takes: {"schema": {"type": "string", "format": "binary"}}}
            }
        return described

    paths: dict[str, dict[str, Any]] = {}
    for entry in routes:
        paths.setdefault(entry.path, {})[entry.method.lower()] = operation(entry)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "sandboxd",
            "version": __version__,
            "description": "Times are seconds, moments Unix time, sizes bytes, and bytes in JSON base64.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
