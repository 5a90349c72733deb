"""What each instruction means: a change to the image's config, or something to do to its files."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from sandboxd.dockerfile.lines import Instruction, at_line, read_instructions
from sandboxd.dockerfile.stages import SETTINGS, check, pairs_of, paths_of, refuse_remote
from sandboxd.dockerfile.words import expand, expand_heredoc
from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.model.image import ImageConfig
from sandboxd.model.layout import PLATFORM
from sandboxd.model.units import MIB, format_size

#: Every Dockerfile has these before its first FROM.
PLATFORM_ARGUMENTS = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in (
        ("PLATFORM", str(PLATFORM)),
        ("OS", PLATFORM.os),
        ("ARCH", PLATFORM.architecture),
        ("VARIANT", ""),
    )
}
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?")
_MOST_TEXT = 4 * MIB
_MOST_VARIABLES = 4096


@dataclass(frozen=True)
class Run:
    """`script` is a heredoc that starts with #!, and is run in place of `argv`."""

    argv: list[str]
    script: str
    env: dict[str, str]
    user: str
    workdir: str
    offline: bool


@dataclass(frozen=True)
class Copy:
    """`origin` is the stage or image that has the `sources`; "" is the context. `texts` are the heredocs.

    A `destination` that ends with a slash is a folder. With `unpack`, a source that is an archive is.
    """

    sources: list[str]
    texts: dict[str, str]
    destination: str
    origin: str = ""
    owner: str = ""
    mode: int | None = None
    unpack: bool = False


@dataclass(frozen=True)
class MakeFolders:
    paths: list[str]
    owner: str = ""


@dataclass(eq=False)
class Settings:
    """A stage, as far as it has been read. `given` has the build's arguments, `outer` the file's."""

    config: ImageConfig = field(default_factory=ImageConfig)
    given: Mapping[str, str] = field(default_factory=dict)
    outer: Mapping[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    author: str = ""
    _has_own_cmd: bool = False
    _expanded: int = 0

    @property
    def variables(self) -> dict[str, str]:
        return self.arguments | self.config.variables

    def expand(self, instruction: Instruction, words: Iterable[str]) -> list[str]:
        variables = self.variables
        return [self._counted(expand(word, variables, instruction.escape)) for word in words]

    def apply(self, instruction: Instruction) -> Run | Copy | MakeFolders | None:
        config, rest = self.config, instruction.rest
        match instruction.keyword:
            case "RUN":
                return self._run(instruction)
            case "COPY" | "ADD":
                return self._copy(instruction)
            case "WORKDIR":
                folder = self._path(*self.expand(instruction, [rest]))
                self.config = replace(config, working_dir=folder)
                return MakeFolders([folder], config.user)
            case "ARG":
                self._declare(instruction)
            case "ENV":
                env = config.variables | self._pairs(instruction)
                self.config = replace(config, env=[f"{name}={value}" for name, value in env.items()])
            case "LABEL":
                self.config = replace(config, labels=(config.labels or {}) | self._pairs(instruction))
            case "USER":
                self.config = replace(config, user=self.expand(instruction, [rest])[0])
            case "STOPSIGNAL":
                self.config = replace(config, stop_signal=self.expand(instruction, [rest])[0])
            case "SHELL":
                self.config = replace(config, shell=instruction.as_list)
            case "CMD":
                self.config, self._has_own_cmd = replace(config, cmd=self._argv(instruction)), True
            case "ENTRYPOINT":  # the base image's CMD was meant for another
                cmd = config.cmd if self._has_own_cmd else None
                self.config = replace(config, entrypoint=self._argv(instruction), cmd=cmd)
            case "EXPOSE":
                words = " ".join(self.expand(instruction, instruction.words)).split()
                ports = (self._counted(port) for word in words for port in _ports(word))
                self.config = replace(config, exposed_ports=_with(config.exposed_ports, ports))
            case "VOLUME":
                paths = self.expand(instruction, instruction.as_list or instruction.words)
                self.config = replace(config, volumes=_with(config.volumes, paths))
                return MakeFolders([posixpath.join("/", path) for path in paths])
            case "MAINTAINER":
                self.author = rest
        if len(self.arguments) + len(self.config.env or ()) > _MOST_VARIABLES:
            raise LimitExceeded(f"the stage has over {_MOST_VARIABLES} variables", "use a file")
        return None

    def _counted(self, text: str) -> str:
        self._expanded += len(text)
        if self._expanded > _MOST_TEXT:
            raise LimitExceeded(f"the stage's settings come to over {format_size(_MOST_TEXT)}", "use files")
        return text

    def _declare(self, instruction: Instruction) -> None:
        variables = ChainMap(self.config.variables, self.arguments)
        for word in instruction.words:
            name, equals, default = word.partition("=")
            if not name:
                raise InvalidRequest(f"{word[:200]!r} is not NAME or NAME=DEFAULT")
            if name in self.given:
                self.arguments[name] = self.given[name]
            elif equals:
                self.arguments[name] = self._counted(expand(default, variables, instruction.escape))
            elif name in self.outer:
                self.arguments[name] = self.outer[name]

    def _pairs(self, instruction: Instruction) -> dict[str, str]:
        names, values = (self.expand(instruction, side) for side in zip(*pairs_of(instruction), strict=True))
        if not all(names):
            raise InvalidRequest(f"{instruction.keyword} has an empty name")
        return dict(zip(names, values, strict=True))

    def _path(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join("/", self.config.working_dir, path)).lstrip("/")

    def _argv(self, instruction: Instruction, line: str | None = None) -> list[str]:
        if (argv := instruction.as_list) is not None:
            return argv
        return [*(self.config.shell or ("/bin/sh", "-c")), instruction.rest if line is None else line]

    def _run(self, instruction: Instruction) -> Run:
        heredocs, script = instruction.heredocs, ""
        if len(heredocs) == 1 and not paths_of(instruction):
            line = heredocs[0].text
            script = line if line.startswith("#!") else ""
        else:
            line = "\n".join((instruction.rest, *(it.text + it.name for it in heredocs)))
        argv, offline = self._argv(instruction, line), instruction.flags.get("network") == "none"
        return Run(argv, script, self.variables, self.config.user, self._path("."), offline)

    def _copy(self, instruction: Instruction) -> Copy:
        *sources, written = self.expand(instruction, paths_of(instruction))
        flags = (instruction.flags.get(name, "") for name in ("from", "chown", "chmod"))
        origin, owner, mode = self.expand(instruction, flags)
        for source in sources:
            refuse_remote(source)
        if "from" in instruction.flags and not origin:
            raise InvalidRequest("--from is empty", "name a stage or an image")
        if mode and not re.fullmatch("0?[0-7]{1,4}", mode):
            raise InvalidRequest(f"--chmod={mode} is not supported", "give an octal mode, like 755")
        texts = {
            it.name: self._counted(expand_heredoc(it.text, self.variables)) if it.expands else it.text
            for it in instruction.heredocs
        }
        destination = self._path(written)
        if posixpath.basename(written) in ("", ".", ".."):
            destination = destination.rstrip("/") + "/"
        unpack = instruction.keyword == "ADD"
        return Copy(sources, texts, destination, origin, owner, int(mode, 8) if mode else None, unpack)


def changed(config: ImageConfig, changes: Iterable[str]) -> ImageConfig:
    """After lines such as `docker commit --change` takes."""
    settings = Settings(config)
    for instruction in read_instructions("\n".join(changes)):
        with at_line(instruction.line):
            if instruction.keyword not in SETTINGS:
                raise InvalidRequest(f"{instruction.keyword} is no change", f"use {', '.join(SETTINGS)}")
            check(instruction)
            settings.apply(instruction)
    return settings.config


def _with(before: dict[str, dict[str, str]] | None, names: Iterable[str]) -> dict[str, dict[str, str]]:
    return (before or {}) | {name: {} for name in names}


def _ports(word: str) -> list[str]:
    if (match := _PORTS.fullmatch(word.lower())) and int(match[1]) <= int(match[2] or match[1]) <= 65535:
        return [f"{port}/{match[3] or 'tcp'}" for port in range(int(match[1]), int(match[2] or match[1]) + 1)]
    raise InvalidRequest(f"{word[:200]!r} is not a port", "write it like 8000, 53/udp or 8000-8010")
