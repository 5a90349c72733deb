"""The outside, in a namespace of the test host: 203.0.113.0/24 is public, and 10.99.0.2 private."""

import subprocess
from pathlib import Path

import pytest

CONFIG = """
network.open = ["10.99.0.2:8002", "10.99.0.2:80", "203.0.113.1:8002"]
network.dns = ["10.99.0.2"]
"""
SET_UP = """
set -e
cat >/run/world.py
ip netns add world
ip -batch - <<END
link add world type veth peer name eth0 netns world
address add 203.0.113.1/24 dev world
link set world up
route add 10.96.0.0/12 via 203.0.113.2
END
ip -n world -batch - <<END
address add 203.0.113.2/24 dev eth0
address add 203.0.113.3/24 dev eth0
address add 10.99.0.2/24 dev eth0
link set eth0 up
END
ip netns exec world python3 -IS /run/world.py 10.99.0.2 >/run/world.log 2>&1 &
echo $!
python3 -IS /run/world.py 203.0.113.1 >/run/world-host.log 2>&1 &
echo $!
until grep -qs ready /run/world.log && grep -qs ready /run/world-host.log; do sleep 0.2; done
"""
_CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=world -keyout - -out -"
)


@pytest.fixture(scope="module")
def world(testhost):
    certificate = subprocess.run(_CERTIFICATE.split(), capture_output=True, text=True, check=True).stdout
    testhost.run("cat >/run/world.pem", stdin=certificate)
    pids = testhost.run(SET_UP, stdin=Path(__file__).with_name("world_servers.py").read_text()).split()
    testhost.configure(CONFIG)
    yield
    testhost.run(f"kill {' '.join(pids)}; ip link delete world; ip netns delete world; rm /run/world*")
    testhost.configure("")
