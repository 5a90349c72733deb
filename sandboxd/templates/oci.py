"""From a container image to a folder of root files, by skopeo and umoci."""

import asyncio
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from sandboxd.backends.base import Site
from sandboxd.errors import HostOverloaded, TemplateError
from sandboxd.host.programs import find_program
from sandboxd.model.layout import INDEX, PLATFORM, Index, Manifest, Platform, choose_image
from sandboxd.model.reference import DIGEST, Reference, parse_reference
from sandboxd.model.template import Recipe
from sandboxd.model.units import format_duration, format_size
from sandboxd.templates.archives import BadImage, open_archive
from sandboxd.templates.folders import make_folders
from sandboxd.templates.images import Defaults

# Where container tools look for credentials, certificates and proxies.
_INHERITED = re.compile(
    r"PATH|HOME|XDG_\w+|REGISTRY_AUTH_FILE|DOCKER_CONFIG|CONTAINERS_\w+|SSL_CERT_\w+|AWS_\w+|(?i:\w+_proxy)"
)
_PASSING = re.compile(
    r"connection re(fused|set)|timeout|toomanyrequests|too many requests|status:? (code )?(429|50[234])", re.I
)
_DENIED = re.compile(r"unauthorized|denied|authentication required|invalid username", re.I)
_DAMAGED = re.compile(r"digest did not match|unexpected EOF|mismatch|checksum|invalid tar|corrupt", re.I)
_SYSTEM_POLICY = "/etc/containers/policy.json"
_REPORT_EVERY = 1.0


class _Settings(Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    volumes: dict[str, object] | None = None


class _ImageConfig(Platform):
    config: _Settings | None = None


async def resolve(site: Site, reference: Reference) -> str:
    """The digest that a tag stands for now. An image for another platform is refused before it is fetched."""
    said = await _skopeo(
        site, str(reference), "inspect", *_access(site, reference, ""), "--no-tags",
        "--format", "={{.Digest}} {{.Os}}/{{.Architecture}}=", f"docker://{reference}",
    )  # fmt: skip
    if not (match := re.search(rf"=({DIGEST}) (\w*)/(\w*)=", said)):
        raise TemplateError(f"cannot tell the digest of {reference}: skopeo said {said[-200:]!r}")
    _check_platform(str(reference), Platform(match[2], match[3]))
    return match[1]


async def unpack_image(
    site: Site, recipe: Recipe, upload: Path | None, root: Path, progress: Callable[[str], None]
) -> Defaults:
    """Make the folder `root`. The folder above it takes the layers meanwhile."""
    layout = root.with_name("layout")
    if upload:
        name = "the uploaded image"
        progress("reading the archive")
        wanted = recipe.image.partition("#")[2]
        source = await asyncio.to_thread(open_archive, upload, wanted, root.with_name("archive"))
        options: list[str] = []
    else:
        reference = parse_reference(recipe.image)
        name, source = str(reference), f"docker://{reference.at(recipe.digest)}"
        options = _access(site, reference, "src-")
    reporter = asyncio.create_task(_report_size(layout, name, progress))
    try:
        # Older umoci reads no zstd.
        await _skopeo(
            site, name, "--tmpdir", root.parent, "copy", "--quiet", "--remove-signatures",
            "--dest-compress-format", "gzip", "--dest-compress-level", "1",
            *options, source, f"oci:{layout}:image", local=bool(upload),
        )  # fmt: skip
    finally:
        reporter.cancel()

    layers, config = _read_layout(name, layout)
    _check_platform(name, config)
    progress("checking the layers")
    script = Path(__file__).with_name("vet_layers.py")
    ending = await site.launcher.run([sys.executable, "-I", "-S", str(script), *map(str, layers)])
    if ending.code:
        raise BadImage(f"{name} is refused: {_cause(ending.console)}", "build the image again")
    progress("unpacking the layers")
    umoci = [find_program("umoci", "install umoci"), "raw", "unpack", *["--rootless"] * bool(os.geteuid())]
    ending = await site.launcher.run([*umoci, "--image", f"{layout}:image", str(root)])
    if ending.code:
        raise _failure(f"cannot unpack {name}", _cause(ending.console) or f"umoci {ending}", local=True)
    settings = config.config or _Settings()
    await asyncio.to_thread(make_folders, root, [settings.working_dir or "/", *(settings.volumes or ())])
    pairs = (entry.partition("=") for entry in settings.env or () if "\0" not in entry)
    env = {key: value for key, equals, value in pairs if key and equals}
    return Defaults(env, settings.working_dir or "", settings.user or "")


def _access(site: Site, reference: Reference, side: str) -> list[str]:
    options = ["--retry-times", "2"]
    if auth_file := site.config.images.auth_file:
        options += [f"--{side}authfile", str(auth_file)]
    if reference.on_loopback:  # as with Docker
        options.append(f"--{side}tls-verify=false")
    return options


async def _skopeo(site: Site, name: str, *arguments: str | Path, local: bool = False) -> str:
    env = {"HOME": os.path.expanduser("~")} | {k: v for k, v in os.environ.items() if _INHERITED.fullmatch(k)}
    platform = ("--override-os", PLATFORM.os, "--override-arch", PLATFORM.architecture)
    argv = [find_program("skopeo", "install skopeo"), *platform, *_policy(env["HOME"]), *map(str, arguments)]
    try:
        async with asyncio.timeout(patience := site.config.timeouts.pull):
            ending = await site.launcher.run(argv, env=env)
    except TimeoutError:
        raise HostOverloaded(
            f"fetching {name} took over {format_duration(patience)}", "try again, or raise timeouts.pull"
        ) from None
    if ending.code:
        what = f"cannot read {name}" if local else f"cannot pull {name}"
        raise _failure(what, _cause(ending.console) or f"skopeo {ending}", local=local)
    return ending.console


def _policy(home: str) -> list[str]:
    """skopeo needs a signature policy. Where the host has none, it gets the one that distributions ship."""
    files = (f"{home}/.config/containers/policy.json", _SYSTEM_POLICY)
    return [] if any(map(os.path.exists, files)) else ["--insecure-policy"]


def _cause(console: str) -> str:
    """A tool's last line, without its log format and the store's paths."""
    line = console.strip().rpartition("\n")[2].strip().removeprefix("\u2a2f ")
    if match := re.search(r'msg="(.*)"', line):
        line = match[1].replace('\\"', '"').replace("\\n", " ")
    line = re.sub(r'^Error parsing image name "[^"]*": ', "", line)
    line = re.sub(r"/[^\s:\"]*/(work/[0-9a-f]{16}|roots)/", "", line)
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{52}", r"\1", line)[-500:]


def _failure(what: str, cause: str, *, local: bool) -> TemplateError | HostOverloaded:
    if "no space left" in cause.lower():
        return HostOverloaded(f"{what}: the store's disk is full", "free some space, and try again")
    if "no image found in" in cause:
        return BadImage(f"{what}: it has no variant for the architecture {PLATFORM}", "build it for x86-64")
    if not local and _PASSING.search(cause):
        return HostOverloaded(f"{what}: {cause}", "check the registry, and try again")
    if not local and _DENIED.search(cause):
        return TemplateError(f"{what}: {cause}", "check the name, and `skopeo login` as the daemon's user")
    if _DAMAGED.search(cause):
        return BadImage(f"{what}, which is damaged or cut short: {cause}", "push or save it again")
    return (BadImage if local else TemplateError)(f"{what}: {cause}")


def _read_layout(name: str, layout: Path) -> tuple[list[Path], _ImageConfig]:
    try:
        image = choose_image(msgspec.json.decode((layout / INDEX).read_bytes(), type=Index), "")
        manifest = msgspec.json.decode((layout / image.path).read_bytes(), type=Manifest)
        if not manifest.layers:
            raise ValueError("it has no layers")
        config = msgspec.json.decode((layout / manifest.config.path).read_bytes(), type=_ImageConfig)
    except (ValueError, msgspec.DecodeError) as error:
        raise BadImage(f"{name} is not a container image: {error}") from None
    return [layout / layer.path for layer in manifest.layers], config


def _check_platform(name: str, platform: Platform) -> None:
    if platform.os not in ("", PLATFORM.os) or platform.architecture not in ("", PLATFORM.architecture):
        raise BadImage(
            f"{name} is for the architecture {platform}, and sandboxes are {PLATFORM}",
            f"build it with --platform {PLATFORM}",
        )


async def _report_size(layout: Path, name: str, progress: Callable[[str], None]) -> None:
    progress(f"fetching {name}")
    while True:
        await asyncio.sleep(_REPORT_EVERY)
        try:
            size = sum(path.stat().st_size for path in layout.rglob("*") if path.is_file())
        except FileNotFoundError:  # a finished blob was renamed
            continue
        progress(f"fetching {name}: {format_size(size)}")
