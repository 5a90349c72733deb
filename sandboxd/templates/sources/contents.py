"""What an image holds, wherever it is: its layers, and what its config says."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from sandboxd.errors import SandboxdError
from sandboxd.model.layout import LARGEST_JSON, PLATFORM, BadImage, Platform, digest_of, short
from sandboxd.model.units import format_size
from sandboxd.templates.blobs import Blob
from sandboxd.templates.images import Defaults

Chunks = AsyncGenerator[bytes, None]


@dataclass(frozen=True)
class Contents:
    #: The lowest first.
    blobs: list[Blob]
    defaults: Defaults


class _Settings(Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    volumes: dict[str, object] | None = None


class _Layers(Struct):
    diff_ids: list[str] | None = None


class _Config(Platform):
    config: dict[str, Any] | None = None
    rootfs: _Layers | None = None
    created: str | None = None


def check_config_size(name: str, size: int) -> None:
    if size > LARGEST_JSON:
        raise BadImage(f"the config of {name} is over {format_size(LARGEST_JSON)}")


def read_config(name: str, data: bytes, layers: int) -> tuple[Defaults, list[str]]:
    """Also gives the digest that the config claims for each layer's plain tar."""
    try:
        config = msgspec.json.decode(data, type=_Config)
        settings = msgspec.convert(config.config or {}, _Settings)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadImage(f"{name} is not a container image: {error}") from None
    if not config.fits:
        raise BadImage(
            f"{name} is for the architecture {config}, and sandboxes are {PLATFORM}",
            f"build it with --platform {PLATFORM}",
        )
    diff_ids = (config.rootfs and config.rootfs.diff_ids) or []
    if len(diff_ids) != layers:
        raise BadImage(
            f"{name} is damaged: it has {layers} layers, and its config lists {len(diff_ids)}",
            "build it again",
        )
    pairs = (entry.partition("=") for entry in settings.env or () if "\0" not in entry)
    defaults = Defaults(
        env={key: value for key, equals, value in pairs if key and equals},
        workdir=settings.working_dir or "",
        user=settings.user or "",
        volumes=list(settings.volumes or ()),
        config=config.config or {},
        id=digest_of(data),
        diff_ids=diff_ids,
        created=config.created or "",
    )
    return defaults, diff_ids


def layer_name(number: int, digest: str, image: str) -> str:
    return f"layer {number} ({short(digest)}) of {image}"


async def verified(chunks: Chunks, digest: str, size: int, error: Callable[[str], SandboxdError]) -> Chunks:
    """Raises `error(why)` in place of ending, unless the bytes have this digest and size."""
    seen, count = hashlib.sha256(), 0
    async with aclosing(chunks):
        async for chunk in chunks:
            if (count := count + len(chunk)) > size:
                raise error(f"it has more than its {size} bytes")
            await asyncio.to_thread(seen.update, chunk)
            yield chunk
    if count < size:
        raise error(f"it has {count} of its {size} bytes")
    if f"sha256:{seen.hexdigest()}" != digest:
        raise error("its bytes do not match its digest")
