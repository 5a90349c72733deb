"""The pytest plugin for tests in the test host, where the emulator can lose a guest or lock up."""

import os
from pathlib import Path

import pytest

#: More lost guests than this in one run are not the emulator's doing.
BUDGET = 3
_LOST = ["SandboxLost", "SandboxNotRunningException"]  # ours, and the E2B SDK's


class HostRuns:
    """A test that loses a sandbox runs again, once, and past a budget of those the run fails.

    `tools/testhost watch` starts pytest again after a lock-up, with the same file in TESTHOST_PROGRESS.
    What has passed is not run again then, and the reruns still count.
    """

    def __init__(self):
        self._progress = os.environ.get("TESTHOST_PROGRESS")
        lines = Path(self._progress).read_text().splitlines() if self._progress else []
        self._notes = [line.split(" ", 1) for line in lines]
        self._passing = {}

    def _noted(self, kind):
        return [test for noted, test in self._notes if noted == kind]

    def _note(self, kind, test):
        self._notes.append((kind, test))
        if self._progress:
            with open(self._progress, "a") as file:
                file.write(f"{kind} {test}\n")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        if passed := set(self._noted("passed")):
            config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
            items[:] = [item for item in items if item.nodeid not in passed]
        for item in items:
            if item.path.parent.name == "host":
                item.add_marker(pytest.mark.host)
            if item.get_closest_marker("host"):
                item.add_marker(pytest.mark.flaky(reruns=1, only_rerun=_LOST))
                if item.get_closest_marker("long_in_host"):
                    item.add_marker(pytest.mark.long)

    def pytest_runtest_logreport(self, report):
        test = report.nodeid
        self._passing[test] = report.passed and (report.when == "setup" or self._passing[test])
        if report.outcome == "rerun":
            self._note("rerun", test)
        elif report.when == "teardown" and self._passing[test]:
            self._note("passed", test)

    def pytest_sessionfinish(self, session):
        if len(self._noted("rerun")) > BUDGET:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if reruns := self._noted("rerun"):
            over = len(reruns) > BUDGET
            verdict = "FAILED: over" if over else "within"
            title = f"{len(reruns)} reruns after a lost sandbox, {verdict} the budget of {BUDGET}"
            terminalreporter.section(title, red=over)
            terminalreporter.line("\n".join(reruns))
