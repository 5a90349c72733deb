"""A program and its result, in the form of SandboxFusion's `/run_code`."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from sandboxd.model.text import Name
from sandboxd.model.units import MIB

#: The template that `sandboxctl template build --preset run-code` is for.
RUN_CODE_TEMPLATE = "run-code"
#: The start of the message of a 504.
TRY_AGAIN = "no result in time, so send the request again: "
#: Bytes of `fetch_files` in one reply.
MOST_FETCHED = 64 * MIB
FilePath = Annotated[str, Meta(min_length=1, max_length=4095, pattern=r"^[^\x00]*$")]


@dataclass(frozen=True)
class Source:
    """What all of a program's cases share. `memory` is the largest of their limits, or 0."""

    language: str
    code: str
    files: Mapping[str, bytes | None]
    compile_timeout: float
    memory: int

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode((self.language, self.code, self.files))).hexdigest()


class Program(Struct, kw_only=True):
    """Unknown fields are ignored, as SandboxFusion does."""

    code: str
    language: Name
    stdin: str | None = None
    compile_timeout: Annotated[float, Meta(ge=0, le=86400)] = 10.0
    run_timeout: Annotated[float, Meta(gt=0, le=86400)] = 10.0
    #: None, or below 1, is no limit but the template's memory.
    memory_limit_MB: int | None = None
    files: dict[FilePath, bytes | None] = {}
    fetch_files: list[FilePath] = []

    @property
    def memory_limit(self) -> int | None:
        return max(self.memory_limit_MB or 0, 0) * MIB or None

    @property
    def size(self) -> int:
        """The memory that it takes."""
        parts = (self.code, self.stdin, *self.files, *self.files.values(), *self.fetch_files)
        return sum(map(sys.getsizeof, parts))


class StepResult(Struct, kw_only=True):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str


class ProgramResult(Struct, kw_only=True):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str = ""
    compile_result: StepResult | None = None
    run_result: StepResult | None = None
    executor_pod_name: str | None = None
    files: dict[str, bytes] = {}
