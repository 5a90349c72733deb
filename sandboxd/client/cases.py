"""The arguments of `run_cases`, as a request."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

from sandboxd.client.calls import SLOW, Call, Labels, _fields, as_bytes, encode
from sandboxd.errors import InvalidRequest
from sandboxd.model.cases import CaseRequest, CasesResult


@dataclass(frozen=True)
class Case:
    """An input. Without `expected`, any output passes. Its limits replace those of the call."""

    stdin: bytes | str = b""
    expected: bytes | str | None = None
    timeout: float | None = None
    memory_limit: int | None = None


class CasesOptions(TypedDict, total=False):
    #: One of `/run_code`'s. The default is python.
    language: str | None
    #: Written beside the code, before it is compiled.
    files: Mapping[str, bytes | str] | None
    #: Seconds for each case, not counting time that the host takes.
    timeout: float | None
    #: Bytes for each case.
    memory_limit: int | None
    compile_timeout: float | None
    #: Skip the cases after the first that fails.
    stop_at_failure: bool
    labels: Labels | None


def run_cases(code: str, cases: Iterable[Case | bytes | str], options: CasesOptions) -> Call[CasesResult]:
    if not isinstance(code, str) or isinstance(cases, str | bytes | Mapping):
        raise InvalidRequest("run_cases takes the code as text, and then a list of cases or of inputs")
    fields = _fields(options, CasesOptions)
    fields["files"] = {path: as_bytes(data) for path, data in fields.get("files", {}).items()}
    listed = [_request(case if isinstance(case, Case) else Case(case)) for case in cases]
    code = code.encode(errors="replace").decode()  # a model's text may hold lone surrogates
    body = encode({"code": code, "cases": listed, **fields})
    return Call("POST", "/v1/cases", CasesResult, body, overdue_after=24 * SLOW)


def _request(case: Case) -> CaseRequest:
    limits = _fields({"timeout": case.timeout, "memory_limit": case.memory_limit}, CasesOptions)
    expected = None if case.expected is None else as_bytes(case.expected)
    return CaseRequest(stdin=as_bytes(case.stdin), expected=expected, **limits)
