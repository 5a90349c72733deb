from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.errors import InvalidRequest
from sandboxd.host.net.firewall import slot_rules
from sandboxd.host.net.policy import Surroundings, read_policy
from sandboxd.model.network import Destination, parse_destination, parse_entry

AROUND = Surroundings(
    IPv4Network("198.18.0.0/15"),
    [parse_destination("10.1.0.0/16:80-90")],
    [IPv4Address("10.0.0.2")],
    [IPv4Address("192.0.2.1")],
)
ports = st.integers(1, 65535)


@given(st.ip_addresses(v=4), st.integers(0, 32), ports, ports)
def test_destinations_read_back(address, prefix, one, other):
    first, last = sorted((one, other))
    addresses = IPv4Network((address, prefix), strict=False)
    assert parse_destination(f" {address}/{prefix}:{first}-{last} ") == Destination(addresses, (first, last))
    assert parse_destination(f"{address}:{one}") == Destination(IPv4Network(address), (one, one))


@given(st.text("0123456789./:-; }\naccept", max_size=24))
def test_no_text_of_a_callers_reaches_the_rules(entry):
    try:
        rules = slot_rules(read_policy(["203.0.113.1" + entry], AROUND), AROUND)
    except InvalidRequest:
        return
    plain = (
        slot_rules(read_policy([like], AROUND), AROUND) for like in ("203.0.113.1", "a.test", "a.test:1")
    )
    assert rules.count("\n") in {each.count("\n") for each in plain}


@pytest.mark.parametrize(
    "entry",
    [
        *("::1", "1.2.3.4:0", "1.2.3.4:9-8", "1.2.3.4/33", "1.2.3", "", "internet", "1.0x7f", "a.test:0"),
        *("*a.test", "a.*.test", "a..test", "https://a.test", "a.test/path", "\u212a.test", "a.test\nb.test"),
    ],
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(InvalidRequest, match="neither an IPv4 destination nor a host name"):
        read_policy([entry], AROUND)


@pytest.mark.parametrize(
    "entry", ["169.254.169.254", "10.2.0.1", "10.1.0.1:443", "192.0.2.1", "198.18.0.3", "127.0.0.1"]
)
def test_an_entry_that_is_closed_to_all_is_refused(entry):
    with pytest.raises(InvalidRequest, match=r"network\.open"):
        read_policy([entry], AROUND)


def test_what_the_operator_has_opened_can_be_allowed():
    assert read_policy(["10.1.0.1:80", "dns"], AROUND).dns
    assert not read_policy([], AROUND) and not read_policy("none", AROUND)


@pytest.mark.parametrize(
    ("entry", "name", "port", "covered"),
    [
        (" A.Test.:443", "a.test", 443, True),
        ("a.test:443", "a.test", 80, False),
        ("a.test", "a.test", 80, True),
        ("a.test", "a.test", 22, False),
        ("a.test", "b.a.test", 443, False),
        ("mirror:8000-8100", "mirror", 8100, True),
        ("*.a.test", "c.b.a.test", 443, True),
        ("*.a.test", "a.test", 443, False),
        ("*.a.test", "ba.test", 443, False),
        ("*.a.test", "b.a.test.other.test", 443, False),
        ("*.a.test", "other.test/.a.test", 443, False),
        ("*.a.test", "other.test\0.a.test", 443, False),
        ("*.a.test", "b." * 126 + "a.test", 443, False),
        ("*", "any.test", 443, True),
        ("*", "192.0.2.7", 443, False),
    ],
)
def test_what_a_name_covers(entry, name, port, covered):
    assert parse_entry(entry).covers(name, port) is covered


def test_a_name_that_could_never_work_is_refused():
    with pytest.raises(InvalidRequest, match=r"network\.dns"):
        read_policy(["a.test"], replace(AROUND, resolvers=[]))
    with pytest.raises(InvalidRequest, match="over 64 characters"):
        read_policy(["a" * 60 + ".test"], AROUND)
