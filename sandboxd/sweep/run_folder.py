"""A run's folder: `run.json` says what was asked and done, and `samples.csv` has a row for each rollout."""

import csv
import io
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from sandboxd.errors import InvalidRequest
from sandboxd.host.files import write_atomically
from sandboxd.model.sandbox import MemoryUse
from sandboxd.model.status import HostInfo, Setting
from sandboxd.model.topology import Topology
from sandboxd.sweep import columns
from sandboxd.sweep.plan import Plan, Training

VERSION = 1
MANIFEST, SAMPLES, REPORT = "run.json", "samples.csv", "report.html"


class Provenance(Struct, kw_only=True):
    """The host as the sweep found it."""

    host: HostInfo
    topology: Topology
    sandboxd: str
    backend: str
    backend_version: str
    probes: str
    settings: dict[str, Setting | None]
    vcpus: int
    guest_memory: int

    @property
    def usable_cpus(self) -> int:
        return sum(len(node.cpus) for node in self.topology.usable())


class Pass(Struct, kw_only=True):
    """One repeat of one cell. Its sandboxes carried the label `labsweep.cell`, set to `label`.

    Its `finished` rollouts took the host `seconds`. `generator_cpu` is the share of a CPU that labsweep used,
    and `generator_lag` the p99 of its own lateness. Memory is per sandbox: `working` is the highest seen.
    """

    config: str
    density: int
    repeat: int
    label: str
    started_at: float
    seconds: float
    finished: int
    generator_cpu: float
    generator_lag: float
    idle: MemoryUse | None = None
    working: MemoryUse | None = None
    #: Under `density = "auto"`, the daemon's limit at the end.
    limit: int | None = None
    first_error: str | None = None


class Ceiling(Struct, kw_only=True):
    """The most that the host admits under a config, and what runs out there: `seats`, `memory` and so on."""

    density: int
    bound_by: str


class Run(Struct, kw_only=True):
    """`refused` gives the reason for each config that the host cannot provide."""

    version: int = VERSION
    id: str
    started_at: float
    plan: Plan
    training: Training
    provenance: Provenance
    passes: list[Pass] = []
    ceilings: dict[str, Ceiling] = {}
    refused: dict[str, str] = {}
    #: The open loop's rollouts a second, for each unit of density.
    rate: float | None = None
    complete: bool = False
    #: The first release read memory only after a rollout's last command.
    polled_memory: bool = False
    #: How much of samples.csv the passes account for.
    samples_size: int = 0
    samples_crc: int = 0

    @property
    def keeps_pages(self) -> bool:
        """A microVM keeps the pages that it touched. Bubblewrap's processes take theirs with them."""
        return self.provenance.backend == "firecracker"

    @property
    def saw_peaks(self) -> bool:
        return self.keeps_pages or self.polled_memory


class _Versioned(Struct):
    version: int


def load_run(folder: Path) -> Run:
    path = folder / MANIFEST
    try:
        data = path.read_text("utf-8-sig")
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise InvalidRequest(f"{path} has version {version}", "upgrade labsweep to read it")
        return msgspec.json.decode(data, type=Run)
    except OSError as error:
        raise InvalidRequest(
            f"cannot read {path}: {error.strerror}", "give a folder of `labsweep run`"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(
            f"{path} is damaged: {error}", f"{folder / SAMPLES} can be analysed alone"
        ) from None


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one."""
    try:
        write_atomically(path, data, durable=True)
    except OSError as error:
        raise InvalidRequest(
            f"cannot write {path}: {error.strerror}", "check the folder and your rights"
        ) from None


def save_run(folder: Path, run: Run) -> None:
    write_whole(folder / MANIFEST, msgspec.json.format(msgspec.json.encode(run)) + b"\n")


def add_pass(folder: Path, run: Run, done: Pass, rows: Iterable[Mapping[str, object]]) -> None:
    """The rows go first, so that a pass counts only once they are all there."""
    text, names = io.StringIO(), list(columns.WRITTEN)
    if run.samples_size:  # an earlier release may have begun the file, with fewer columns
        with (folder / SAMPLES).open(encoding="utf-8") as begun:
            names = next(csv.reader(begun))
    else:
        print(*names, sep=",", file=text)
    for row in rows:
        task = columns.as_cell(str(row["task"]))
        # Left to itself, csv quotes a carriage return only where one ends its lines.
        quoting: Literal[0, 2] = csv.QUOTE_MINIMAL if task.isprintable() else csv.QUOTE_NONNUMERIC
        writer = csv.DictWriter(text, names, extrasaction="ignore", lineterminator="\n", quoting=quoting)
        writer.writerow({**row, "task": task})
    data = text.getvalue().encode()
    with (folder / SAMPLES).open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    run.samples_size += len(data)
    run.samples_crc = zlib.crc32(data, run.samples_crc)
    run.passes.append(done)
    save_run(folder, run)


def drop_unfinished_pass(folder: Path, run: Run) -> None:
    path = folder / SAMPLES
    with path.open("a+b") as file:
        file.seek(0)
        if zlib.crc32(file.read(run.samples_size)) != run.samples_crc:
            raise InvalidRequest(f"{path} was changed after the sweep wrote it", "restore it, or start anew")
        file.truncate(run.samples_size)
