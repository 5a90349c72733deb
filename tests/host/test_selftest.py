import json
import os

import pytest

SELFTEST = (
    "sandboxctl selftest --out /run/selftest.json >&2; echo $?; cat /run/selftest.json; rm /run/selftest.json"
)
LEFT = "ip -o link | grep -c selftest; ls /sys/fs/cgroup | grep -c selftest; pgrep -c sha256sum; true"


def selftest(testhost):
    status, _, report = testhost.run(SELFTEST).partition("\n")
    checks = {check["name"]: check for check in json.loads(report)["checks"]}
    return int(status), checks, report


@pytest.mark.long
def test_every_check_passes_and_leaves_nothing(testhost):
    status, checks, report = selftest(testhost)
    assert (status, [check["outcome"] for check in checks.values()]) == (0, ["passed"] * 6), checks
    assert "each of 2" in checks["NUMA nodes"]["found"]
    assert [len(seconds) for seconds in json.loads(report)["samples"].values()] == [7, 7]
    assert os.environ["SANDBOXD_TOKEN"] not in report
    assert f'"{testhost.run("hostname").strip()}"' not in report
    assert testhost.run(LEFT).split() == ["0"] * 3


@pytest.mark.long
def test_a_firewall_that_drops_forwarded_packets_fails_one_check(testhost):
    drop = "type filter hook forward priority 0; policy drop;"
    testhost.run(f"nft 'add table inet other; add chain inet other closed {{ {drop} }}'")
    try:
        status, checks, _ = selftest(testhost)
    finally:
        testhost.run("nft delete table inet other")
    assert (status, [name for name in checks if checks[name]["outcome"] != "passed"]) == (
        1,
        ["network policy"],
    )
    assert "firewalld" in checks["network policy"]["found"]


def test_a_host_in_use_is_left_alone(testhost, client):
    with client.create("python"):
        assert "1 sandboxes are leased" in testhost.run("! sandboxctl selftest --out /run/selftest.json 2>&1")
