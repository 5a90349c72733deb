"""Which images the host's policy.json lets in. Only signatures need a tool, skopeo."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from sandboxd.backends.base import Site
from sandboxd.errors import HostError, TemplateError
from sandboxd.host.programs import find_program
from sandboxd.model.layout import PLATFORM, ImageManifest
from sandboxd.model.reference import Reference
from sandboxd.templates.sources import host_files

Requirements = list[dict[str, Any]]

# Where container tools look for credentials, certificates and proxies.
_INHERITED = re.compile(
    r"PATH|HOME|XDG_\w+|REGISTRY_AUTH_FILE|DOCKER_CONFIG|CONTAINERS_\w+|SSL_CERT_\w+|AWS_\w+|(?i:\w+_proxy)"
)


class _Policy(Struct):
    default: Annotated[Requirements, Meta(min_length=1)]
    transports: dict[str, dict[str, Annotated[Requirements, Meta(min_length=1)]]] = {}


def required_signatures(reference: Reference, digest: str | None, verb: str = "pull") -> Requirements:
    """Raises if the policy rejects the image outright. Blocks."""
    required = _requirements("docker", list(_scopes(reference, digest)))
    if any(it.get("type") == "reject" for it in required):
        raise TemplateError(f"cannot {verb} {reference}: this host's policy.json rejects it")
    return required


def check_upload(store: Path) -> None:
    """An upload has no signature, and is easily turned from one kind of archive into the other. Blocks."""
    if _requirements("docker-archive", []) and _requirements("oci", [*map(str, (store, *store.parents))]):
        raise TemplateError(
            "this host's policy.json rejects uploaded images", "have it accept the transport docker-archive"
        )


def _requirements(transport: str, scopes: list[str]) -> Requirements:
    """Of the first scope that the policy has. None at all means that anything is accepted."""
    for folder in (host_files.own(), host_files.SYSTEM):
        if policy := host_files.load(folder / "policy.json", _Policy):
            known = policy.transports.get(transport, {})
            required = next((known[scope] for scope in (*scopes, "") if scope in known), policy.default)
            return [it for it in required if it.get("type") != "insecureAcceptAnything"]
    return []


def _scopes(reference: Reference, digest: str | None) -> Iterator[str]:
    if digest:
        yield reference.at(digest)
    yield str(reference)
    scope = f"{reference.registry}/{reference.repository}"
    while scope:
        yield scope
        scope = scope.rpartition("/")[0]
    domain = reference.registry.partition(":")[0]
    while domain := domain.partition(".")[2]:
        yield f"*.{domain}"


async def check_signatures(
    site: Site, reference: Reference, digest: str, manifest: ImageManifest, required: Requirements, work: Path
) -> None:
    """skopeo checks signatures only as it copies. It skips the layers that its target seems to have."""
    try:
        skopeo = find_program("skopeo", "install skopeo")
    except HostError:
        raise HostError(
            f"this host's policy.json demands a signature for {reference}, and only skopeo can check one",
            "install skopeo",
        ) from None
    (work / "policy.json").write_bytes(msgspec.json.encode({"default": required}))
    (work / "image/blobs/sha256").mkdir(parents=True)
    for layer in manifest.layers:
        (work / "image" / layer.path).touch()
    auth_file = site.config.images.auth_file
    argv = [
        skopeo, "--policy", f"{work}/policy.json",
        "--override-os", PLATFORM.os, "--override-arch", PLATFORM.architecture,
        "copy", "--quiet", "--remove-signatures", "--retry-times", "2",
        *(["--src-authfile", str(auth_file)] if auth_file else []),
        *(["--src-tls-verify=false"] if reference.on_loopback else []),
        f"docker://{reference.at(digest)}", f"oci:{work}/image:image",
    ]  # fmt: skip
    env = {"HOME": str(host_files.home())} | {k: v for k, v in os.environ.items() if _INHERITED.fullmatch(k)}
    if (ending := await site.launcher.run(argv, env=env)).code:
        said = re.search(r'msg="(.*)"\s*$', ending.console)
        cause = said[1].replace('\\"', '"')[-500:] if said else f"skopeo {ending}"
        raise TemplateError(
            f"cannot pull {reference}: this host's policy.json demands a signature: {cause}",
            origin="request" if "Source image rejected" in cause else "host",
        )
