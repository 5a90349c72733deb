"""A bubblewrap daemon on this machine."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from sandboxd import Client, DaemonUnavailable
from sandboxd.host.files import remove_tree
from tests.support.waiting import wait_for

CHECKOUT = Path(__file__).parents[2]
ROOTFS = CHECKOUT / "build/guest/rootfs/python.tar"
AGENT = CHECKOUT / "build/sandboxd-agent"
BIN = Path(sys.executable).parent
ADMIN_TOKEN = "admin-token-for-tests"
SANDBOXES_TOKEN = "sandboxes-token-for-tests"
RUN_CODE_TOKEN = "run-code-token-for-tests"
#: Set it to run the same tests against daemons of several processes.
WORKERS = os.environ.get("TEST_WORKERS")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LocalDaemon:
    """Its launcher stands apart, as the holder does, so sandboxes outlive `restart`."""

    program = (BIN / "sandboxd",)
    #: Runs the holder.
    python = (sys.executable,)
    #: Where its folder goes.
    scratch = None
    workers = f"workers = {WORKERS}" if WORKERS else ""
    holder_code = "from sandboxd.host.launcher.server import main; main()"

    def __init__(self, drop_in="", store=None):
        assert ROOTFS.exists() and AGENT.exists(), "run `make agent guest-assets` first"
        # Not pytest's folder, whose path is too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="sandboxd-", dir=self.scratch))
        self.store = store or self.folder / "store"
        self.config = self.folder / "sandboxd.toml"
        self.log = self.folder / "log"
        self.token = None
        self.url = f"unix://{self.folder}/run/sandboxd.sock"
        self.docker_host = f"unix://{self.folder}/run/docker.sock"
        port = free_port()
        self.tcp_url = f"http://127.0.0.1:{port}"
        self.process = self.holder = None
        # A copy, since a rebuild of the agent would change every image's key.
        agent = shutil.copy(AGENT, self.folder)
        self.config.write_text(f"""
            backend = "bubblewrap"
            store = "{self.store}"
            runtime_dir = "{self.folder}/run"
            agent = "{agent}"
            api.listen = "127.0.0.1:{port}"
            api.tokens.admin = "{ADMIN_TOKEN}"
            api.tokens.sandboxes = "{SANDBOXES_TOKEN}"
            api.tokens.run_code = "{RUN_CODE_TOKEN}"
            host.disk_overcommit = 10000
            pool.size = 2
            {self.workers}
            templates.python.rootfs = "{ROOTFS}"
        """)
        (self.folder / "conf.d").mkdir()
        self.write_drop_in(drop_in)

    @property
    def env(self):
        return {**os.environ, "SANDBOXD_URL": self.url, "SANDBOXD_TOKEN": ""}

    def client(self, **options):
        return Client(self.url, **options)

    def run(self, script):
        return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout

    def sandboxctl(self, *arguments, check=False):
        argv = [BIN / "sandboxctl", *arguments]
        return subprocess.run(argv, env=self.env, capture_output=True, text=True, check=check)

    def pids(self):
        """Of the daemon and the holder."""
        return self.process.pid, self.holder.pid

    def crash(self):
        self.restart(signal.SIGKILL)

    def write_drop_in(self, text):
        (self.folder / "conf.d/50-test.toml").write_text(text)

    def configure(self, drop_in):
        self.write_drop_in(drop_in)
        with self.client() as client:
            client.reload()

    def start(self, wait_for_template=True):
        holder = f"{self.folder}/launcher.sock"
        if self.holder is None:
            self.holder = subprocess.Popen(
                [*self.python, "-c", self.holder_code, holder, "--private"], stdin=subprocess.PIPE
            )
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.program, "--config", self.config],
                stderr=log,
                env={**os.environ, "SANDBOXD_HOLDER": holder, "RUNTIME_DIRECTORY": f"{self.folder}/run"},
            )
        wait_for(self._answers, "the daemon", step=0.02)
        if wait_for_template:
            with self.client() as client:
                client.wait_for_template("python")
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def restart(self, number=signal.SIGTERM):
        self.stop(number)
        self.start()

    def stop_holder(self):
        self.holder.stdin.close()
        self.holder.wait(60)
        self.holder = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        log = self.close()
        assert "Traceback" not in log, log[log.index("Traceback") :][:4000]

    def close(self):
        if self.process:
            self.stop()
        if self.holder:
            self.stop_holder()
        log = self.log.read_text()
        remove_tree(self.folder)
        return log

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()[-4000:]
        try:
            with self.client(retry_for=0) as client:
                return client.status()
        except DaemonUnavailable:
            return None
