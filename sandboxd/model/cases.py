"""One program on many inputs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandboxd.model.command import ExecResult
from sandboxd.model.program import FilePath, Source
from sandboxd.model.sandbox import Labels
from sandboxd.model.text import Name
from sandboxd.model.units import MIB, TIB

MAX_CASES = 10_000
#: Bytes of output in one reply, shared evenly among its cases' streams.
OUTPUT_KEPT = 64 * MIB

Verdict = Literal[
    "passed", "wrong_output", "runtime_error", "timed_out", "out_of_memory", "compile_error", "skipped"
]
_Timeout = Annotated[float, Meta(gt=0, le=86400)]
_Memory = Annotated[int, Meta(ge=MIB, le=8 * TIB)]


class CaseRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """stdout must be `expected`, apart from space at the ends of lines and blank lines at the end."""

    stdin: bytes = b""
    expected: bytes | None = None
    timeout: _Timeout | None = None
    memory_limit: _Memory | None = None


class CasesRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """`timeout` and `memory_limit` are for each case that has none of its own.

    With `stop_at_failure`, the cases after the first that fails, in their order here, are skipped.
    """

    code: str
    cases: Annotated[list[CaseRequest], Meta(min_length=1, max_length=MAX_CASES)]
    language: Name = "python"
    files: dict[FilePath, bytes] = {}
    timeout: _Timeout = 10.0
    memory_limit: _Memory | None = None
    compile_timeout: _Timeout = 30.0
    stop_at_failure: bool = False
    labels: Labels = {}

    def source(self) -> Source:
        memory = max(case.memory_limit or self.memory_limit or 0 for case in self.cases)
        return Source(self.language, self.code, self.files, self.compile_timeout, memory)


class CaseResult(Struct, kw_only=True):
    """A case that was skipped, or whose program did not compile, has no `result`."""

    verdict: Verdict
    result: ExecResult | None = None


class CasesResult(Struct, kw_only=True):
    """`cases` are in the request's order. A language without a compile step has no `compile`."""

    cases: list[CaseResult]
    compile: ExecResult | None = None

    @property
    def passed(self) -> int:
        return sum(case.verdict == "passed" for case in self.cases)

    @property
    def ok(self) -> bool:
        return self.passed == len(self.cases)
