from itertools import pairwise

import pytest

from sandboxd import Forbidden, Unauthorized
from sandboxd.api.auth import require
from sandboxd.config.schema import Tokens


def test_hosts_one_step_apart_in_a_change_of_the_admin_token_accept_each_other():
    steps = [
        Tokens(admin="old"),
        Tokens(admin="old", other_admin="new"),
        Tokens(admin="new", other_admin="old"),
        Tokens(admin="new"),
    ]
    for one, other in pairwise(steps):
        require(one, "admin", {other.admin: "admin"}, "")
        require(other, "admin", {one.admin: "admin"}, "")
    with pytest.raises(Unauthorized):
        require(steps[-1], "admin", {"old": "admin"}, "")


def test_a_token_opens_no_more_than_its_scope_and_its_place_allow():
    tokens = Tokens(admin="a", other_admin="b", sandboxes="s", run_code="r")
    require(tokens, "run_code", {"r": "run_code"}, "")
    with pytest.raises(Forbidden):
        require(tokens, "admin", {"s": "admin"}, "")
    for scope, given in (
        ("sandboxes", {"r": "admin"}),
        ("run_code", {"b": "run_code"}),
        ("admin", {"": "admin"}),
    ):
        with pytest.raises(Unauthorized):
            require(tokens, scope, given, "")
