"""An error keeps its origin and whether it is retryable, wherever it travels."""

import copy
import pickle

import msgspec
import pytest

from sandboxd import errors
from sandboxd.engine.leases.exits import ExitReasons
from sandboxd.model.status import ErrorBody

KINDS = [it for it in vars(errors).values() if isinstance(it, type) and issubclass(it, errors.SandboxdError)]


def over_the_wire(error):
    return msgspec.json.decode(msgspec.json.encode(ErrorBody.of(error)), type=ErrorBody).to_error()


@pytest.mark.parametrize(
    "travel", [over_the_wire, copy.copy, lambda error: pickle.loads(pickle.dumps(error))]
)
def test_an_error_arrives_as_it_left(travel):
    for kind in KINDS:
        for origin in ("request", "sandbox", "host"):
            for retryable in (False, True):
                got = travel(kind("cause", "fix", origin=origin, retryable=retryable))
                assert (type(got), str(got)) == (kind, "cause; fix")
                assert (got.origin, got.retryable) == (origin, retryable)


def test_a_reworded_error_keeps_the_rest():
    error = errors.InvalidRequest("no such folder", "make it", origin="sandbox").about("box")
    assert (type(error), error.origin) == (errors.InvalidRequest, "sandbox")
    assert str(error) == "box: no such folder; make it"


def test_retryable_follows_an_unusual_origin():
    assert errors.TemplateError("its file is gone", origin="host").retryable
    assert not errors.SandboxLost("its code did it", origin="sandbox").retryable


@pytest.mark.parametrize(
    ("code", "origin", "retryable"),
    [
        ("invalid_request", "request", False),
        ("sandbox_not_found", "request", False),
        ("sandbox_crashed", "sandbox", False),
        ("file_not_found", "sandbox", False),
        ("host_error", "host", True),
        ("node_lost", "host", True),
        ("internal", "host", False),
        ("from_a_later_daemon", "host", False),
    ],
)
def test_an_error_of_the_first_release_takes_after_its_class(code, origin, retryable):
    error = ErrorBody(code=code, message="cause", retryable=False).to_error()
    assert (error.origin, error.retryable) == (origin, retryable)


def test_undecodable_bytes_can_be_quoted():
    assert str(over_the_wire(errors.NotFound("no \udc80", "try \udc81"))) == r"no \udc80; try \udc81"


def test_the_next_daemon_knows_whose_doing_a_sandbox_s_end_was(tmp_path):
    path = tmp_path / ".fates"
    path.write_bytes(b'["old","sandbox_crashed","cause",null]\n[]\n["torn","sandb\n')
    ExitReasons(tmp_path).add("new", errors.SandboxLost("cause", origin="sandbox"))
    reasons = ExitReasons(tmp_path)
    assert [(type(it), it.origin, it.retryable) for it in map(reasons.get, ("old", "new"))] == [
        (errors.SandboxCrashed, "sandbox", False),
        (errors.SandboxLost, "sandbox", False),
    ]
