"""A Dockerfile's stages. What could never build is refused here, before any step runs."""

import re
from dataclasses import dataclass, field

from sandboxd.dockerfile.lines import Instruction, at_line, read_instructions, without_heredocs
from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.model.text import suggest
from sandboxd.model.units import MIB, format_size
from sandboxd.text_files import decode_text

LARGEST = MIB
_MOST_INSTRUCTIONS = 2000
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"network"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
}
#: These change the image's config and none of its files.
SETTINGS = ("CMD", "ENTRYPOINT", "ENV", "EXPOSE", "LABEL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR")
_KEYWORDS = {*_FLAGS, *SETTINGS, "ARG", "SHELL", "MAINTAINER", "HEALTHCHECK"}
_INSTEAD = {
    "mount": "remove it; COPY the files that the step needs, and pass values with ARG",
    "security": "remove it; root has every capability in a sandbox",
    "exclude": "list the files in .dockerignore",
    "parents": "write a COPY for each folder",
}
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|git@")


@dataclass(frozen=True)
class Stage:
    """`start` is its FROM. A stage that has no name is known by its number."""

    name: str
    start: Instruction
    body: list[Instruction] = field(default_factory=list)


@dataclass(frozen=True)
class Dockerfile:
    #: The ARGs before the first FROM.
    arguments: list[Instruction]
    stages: list[Stage]

    def number_of(self, name: str) -> int | None:
        return next((n for n, stage in enumerate(self.stages) if name and stage.name == name.lower()), None)

    def target(self, name: str) -> int:
        """The number of the stage to build, which without a name is the last."""
        if (number := self.number_of(name) if name else len(self.stages) - 1) is None:
            names = [stage.name for stage in self.stages if stage.name]
            fix = suggest(name, names) if names else "name one with FROM IMAGE AS NAME"
            raise InvalidRequest(f"the Dockerfile has no stage {name!r}", fix)
        return number


def read_dockerfile(data: bytes) -> Dockerfile:
    if len(data) > LARGEST:
        raise LimitExceeded(f"the Dockerfile is over {format_size(LARGEST)}", "COPY large files")
    instructions, dockerfile = read_instructions(decode_text(data)), Dockerfile([], [])
    if len(instructions) > _MOST_INSTRUCTIONS:
        raise LimitExceeded(f"the Dockerfile has over {_MOST_INSTRUCTIONS} instructions", "join some")
    for instruction in instructions:
        with at_line(instruction.line):
            check(instruction)
            if instruction.keyword == "FROM":
                dockerfile.stages.append(Stage(_stage_name(instruction, dockerfile), instruction))
            elif dockerfile.stages:
                dockerfile.stages[-1].body.append(instruction)
            elif instruction.keyword == "ARG":
                dockerfile.arguments.append(instruction)
            else:
                raise InvalidRequest(f"{instruction.keyword} comes before any FROM", "only ARG may")
    if not dockerfile.stages:
        raise InvalidRequest("the Dockerfile has no FROM", "begin it with FROM IMAGE")
    return dockerfile


def check(instruction: Instruction) -> None:
    keyword = instruction.keyword
    if keyword == "ONBUILD":
        raise InvalidRequest("ONBUILD is not supported", "put the step in the Dockerfiles that build on this")
    if keyword == "HEALTHCHECK" and instruction.rest.upper() != "NONE":
        raise InvalidRequest("HEALTHCHECK is not supported", "remove it, and run the check with exec")
    if keyword not in _KEYWORDS:
        fix = suggest(keyword, {known.lower() for known in _KEYWORDS})
        raise InvalidRequest(f"unknown instruction {keyword[:50]!r}", fix)
    for flag in instruction.flags:
        if flag not in _FLAGS.get(keyword, ()):
            raise InvalidRequest(f"{keyword} --{flag} is not supported", _INSTEAD.get(flag, "remove it"))
    if not instruction.rest or (keyword in ("RUN", "SHELL") and instruction.as_list == []):
        raise InvalidRequest(f"{keyword} has no arguments")
    if instruction.flags.get("network", "none") not in ("default", "none"):
        raise InvalidRequest(f"RUN --network={instruction.flags['network']} is not supported", "remove it")
    if keyword == "SHELL" and not instruction.as_list:
        raise InvalidRequest("SHELL is not a JSON list", 'write it like SHELL ["/bin/bash", "-c"]')
    if keyword in ("ENV", "LABEL"):
        pairs_of(instruction)
    if keyword in ("COPY", "ADD"):
        *sources, _ = paths_of(instruction) or [""]
        if not (sources or (instruction.heredocs and paths_of(instruction))):
            raise InvalidRequest(f"{keyword} needs a source and a destination")
        for source in sources:
            refuse_remote(source)


def refuse_remote(source: str) -> None:
    if _REMOTE.match(source):
        raise InvalidRequest("a URL as a source is not supported", "fetch it in a RUN, with curl or git")


def paths_of(instruction: Instruction) -> list[str]:
    """The sources of a COPY or an ADD, less its heredocs, and then the destination."""
    return instruction.as_list or without_heredocs(instruction.words)


def pairs_of(instruction: Instruction) -> list[tuple[str, str]]:
    """Of an ENV or a LABEL, in either form, with quotes and variables still in them."""
    first, *others = words = instruction.words
    if "=" not in first and others:
        return [(first, instruction.rest.removeprefix(first).lstrip())]
    for word in words:
        if "=" not in word or word.startswith("="):
            raise InvalidRequest(f"{word[:200]!r} is not NAME=VALUE", "put a value with spaces in quotes")
    return [word.partition("=")[::2] for word in words]


def _stage_name(instruction: Instruction, dockerfile: Dockerfile) -> str:
    match instruction.words:
        case [_]:
            return ""
        case [_, word, name] if word.upper() == "AS" and re.fullmatch(r"[A-Za-z][\w.-]*", name):
            if dockerfile.number_of(name) is not None:
                raise InvalidRequest(f"there is a stage {name!r} already", "give each its own name")
            return name.lower()
    raise InvalidRequest("FROM is not understood", "write FROM IMAGE, or FROM IMAGE AS NAME")
