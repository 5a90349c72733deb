"""The daemon in the test host, and the kernel's own view of it."""

import os
import subprocess

from sandboxd import Client
from tests.support.local import BIN, CHECKOUT
from tests.support.waiting import wait_for

HOLDER = "/sys/fs/cgroup/sandboxd.slice/sandboxd-holder.service"
JAILS = "/var/lib/sandboxd/jails"
DROP_IN = "/etc/sandboxd/conf.d/90-test.toml"

_CENSUS = f"""
echo vmms $(pgrep -cx firecracker)
echo jails $(ls -d {JAILS}/*/* {JAILS}/.worker*/*/* 2>/dev/null | wc -l)
echo records $(ls -d /run/sandboxd/leases/* /run/sandboxd/leases/.worker*/* 2>/dev/null | wc -l)
echo work $(ls /var/lib/sandboxd/work | wc -l)
echo mounts $(grep -c {JAILS} /proc/1/mountinfo)
"""


class Host:
    store = "/var/lib/sandboxd"

    def __init__(self):
        exports = subprocess.run([CHECKOUT / "tools/testhost", "env"], capture_output=True, text=True)
        assert exports.returncode == 0, exports.stderr
        variables = dict(line.removeprefix("export ").split("=", 1) for line in exports.stdout.splitlines())
        self.url, self.token = variables["SANDBOXD_URL"], variables["SANDBOXD_TOKEN"]
        self.docker_host = variables["DOCKER_HOST"]
        self.env = {**os.environ, **variables}

    def client(self, **options):
        return Client(self.url, self.token, **{"retry_for": 180, **options})

    def run(self, script, stdin="", check=True):
        """Runs shell text there as root, and returns what it printed."""
        argv = [CHECKOUT / "tools/testhost", "run", "--", "sh", "-c", script]
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), f"{script}: status {done.returncode}: {done.stderr}"
        return done.stdout

    def sandboxctl(self, *arguments):
        """From out here, as a client."""
        return subprocess.check_output([BIN / "sandboxctl", *arguments], env=self.env, text=True)

    def figures(self, script):
        """From lines of `NAME NUMBER`."""
        return {name: int(value) for name, value in map(str.split, self.run(script).splitlines())}

    def pids(self):
        """Of the daemon and the holder."""
        return tuple(map(int, self.run("systemctl show -P MainPID sandboxd sandboxd-holder").split()))

    def crash(self):
        """Returns once systemd has brought another daemon up."""
        with self.client() as client:
            started = client.status().started_at
            self.run("kill -KILL $(systemctl show -P MainPID sandboxd)")
            assert client.status().started_at > started

    def configure(self, drop_in):
        """An empty text removes the drop-in."""
        self.run(f"cat >{DROP_IN}" if drop_in else f"rm -f {DROP_IN}", stdin=drop_in)
        with self.client() as client:
            client.reload()

    def restart(self, drop_in):
        """As `configure`, for the settings that a reload leaves."""
        self.configure(drop_in)
        self.run("systemctl restart sandboxd")

    def audit(self):
        """Wait until the host holds nothing but its full pool."""
        seen = {}

        def clean():
            status = client.status()
            pooled = sum(node.pooled for node in status.nodes)
            seen.update(leased=status.leased, pooled=pooled)
            if status.leased or any(it.pooled != it.pool_target for it in (*status.templates, *status.pools)):
                return False
            seen.update(census := self.figures(_CENSUS))
            return census == {"vmms": pooled, "jails": pooled, "records": 0, "work": 0, "mounts": 0}

        with self.client() as client:
            try:
                wait_for(clean, step=0.3)
            except AssertionError:
                for box in client.list():
                    box.destroy()
                raise AssertionError(f"something leaked: {seen}") from None
