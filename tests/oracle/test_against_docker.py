"""One probe in a Docker container and in a sandbox. They may differ only as docs/containers.md says."""

import re
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import NamedTuple

import pytest

from sandboxd import Recipe
from sandboxd.model.units import MIB
from tests.oracle import engine, odd_images
from tests.support.images import oci_archive
from tests.support.local import CHECKOUT

pytestmark = [pytest.mark.host, pytest.mark.long, pytest.mark.timeout(1800)]

MEMORY = 256 * MIB
IMAGES = {"bare": odd_images.bare, "accounts": odd_images.accounts, "metadata": odd_images.metadata}
#: The heading in the docs under which each backend's own differences stand.
SECTIONS = {"firecracker": "In a microVM", "bubblewrap": "Under bubblewrap"}


class Case(NamedTuple):
    image: str
    user: str | None = None
    terminal: bool = False
    argv: tuple = ("/probe",)


CASES = [
    Case("bare"),
    Case("bare", "1234"),
    Case("bare", terminal=True),
    Case("bare", argv=("/probe", "threads")),
    *(
        Case("accounts", user)
        for user in (None, "root", "0", "twin", "1000", "homeless", "app:staff", "77:88")
    ),
    Case("accounts", terminal=True),
    Case("metadata"),
    Case("metadata", "7", terminal=True),
]


def facts(output):
    found = dict(line.split("\t", 1) for line in output.splitlines())
    assert found.keys() & {"can.thread-stack-256MiB", "can.start-1000-threads"}, f"it ended early: {output}"
    return found


def listed(heading):
    """The patterns in the last column of the table under that heading."""
    section = (CHECKOUT / "docs/containers.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = [row.split(" | ")[-1] for row in section.splitlines() if row.startswith("| ")]
    return re.findall(r"`([^`]+)`", " ".join(cells))


def ask_docker():
    with engine.running_engine():
        for name, image in IMAGES.items():
            engine.start_container(name, image(), MEMORY)
        return {
            case: facts(engine.execute(case.image, case.argv, case.user, case.terminal)) for case in CASES
        }


def ask_sandboxes(client):
    with ExitStack() as stack:
        boxes, answers = {}, {}
        for name, image in IMAGES.items():
            upload = client.upload_root([oci_archive(image=image())])
            client.build_template(f"oracle-{name}", Recipe(image=upload, memory=MEMORY, pool=0))
            stack.callback(client.remove_template, f"oracle-{name}")
            boxes[name] = stack.enter_context(client.create(f"oracle-{name}"))
        for case in CASES:
            terminal = (24, 80) if case.terminal else None
            result = boxes[case.image].start(list(case.argv), user=case.user, terminal=terminal).wait()
            assert result.ok, (case, result)
            answers[case] = facts(result.stdout.decode())
        return answers


def differences(docker, ours):
    """The first example of each fact that differs."""
    found = {}
    for case in CASES:
        for name in sorted(docker[case].keys() | ours[case].keys()):
            if (theirs := docker[case].get(name)) != (mine := ours[case].get(name)):
                found.setdefault(name, f"{name}: {theirs!r} under Docker, {mine!r} here, for {case}")
    return found


@pytest.fixture(scope="module")
def docker(testhost):
    return ask_docker()


@pytest.mark.parametrize("backend", SECTIONS)
def test_every_difference_is_in_the_docs(request, docker, backend):
    daemon = request.getfixturevalue("testhost" if backend == "firecracker" else "local_daemon")
    with daemon.client() as client:
        assert client.status().backend == backend
        found = differences(docker, ask_sandboxes(client))
    patterns = listed("On both backends") + listed(SECTIONS[backend])
    unlisted = [text for name, text in found.items() if not any(fnmatchcase(name, it) for it in patterns)]
    assert not unlisted, "\n".join(unlisted)
    # What bubblewrap inherits from its host varies, so only a microVM can show that an entry is out of date.
    if backend == "firecracker":
        assert not [it for it in patterns if not any(fnmatchcase(name, it) for name in found)]
