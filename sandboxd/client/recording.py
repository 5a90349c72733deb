"""The requests that record episodes."""

from urllib.parse import quote

from sandboxd.client.calls import Call, Labels, encode
from sandboxd.model.recording import Recorded, RecordRequest


def record(name: str, labels: Labels, received: int, ttl: float) -> Call[Recorded]:
    body = RecordRequest(labels=dict(labels), received=received, ttl=ttl)
    return Call("PUT", f"/v1/admin/recordings/{quote(name, safe='')}", Recorded, encode(body))


def stop(name: str) -> Call[None]:
    return Call("DELETE", f"/v1/admin/recordings/{quote(name, safe='')}", type(None))
