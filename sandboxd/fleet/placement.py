"""Which host gets a create: pure functions, with no clock and no I/O."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

#: Seconds that a create waits for its group's or its image's host, before it takes room elsewhere.
PATIENCE = 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A host, as it stands for one template. All counts are sandboxes."""

    name: str
    #: It does not follow the load, so that every daemon ranks the hosts alike.
    capacity: int
    #: What it would admit at once, and what it would when empty.
    room: int
    ceiling: int
    queued: int = 0
    warm: int = 0
    #: It has the template's image, or is building it.
    holds: bool = False
    #: It has yet to get the template going, or has failed to.
    unfit: bool = False


@dataclass(frozen=True, slots=True)
class Wish:
    template: str
    count: int = 1
    group: str | None = None


@dataclass(frozen=True, slots=True)
class Choice:
    host: str
    #: Stand in line there. Otherwise the host admits the create at once, or declines it.
    wait: bool


def score(key: str, name: str, weight: float = 1) -> float:
    """Rendezvous hashing: a host has the highest score for a share of all keys that follows its weight."""
    digest = hashlib.blake2b(f"{name}\0{key}".encode(errors="replace"), digest_size=6).digest()
    return weight / -math.log((int.from_bytes(digest) + 0.5) / (1 << 48))


def rank(key: str, hosts: Iterable[Candidate]) -> list[Candidate]:
    return sorted(hosts, key=lambda host: score(key, host.name, host.capacity), reverse=True)


def choose(hosts: Sequence[Candidate], wish: Wish, seed: str, waited: float = 0.0) -> Choice:
    """`hosts` is not empty. `seed` settles what is left to chance."""
    able = _preferring(hosts, lambda host: host.ceiling >= wish.count)
    home, *others = rank(wish.template, _preferring(able, lambda host: not host.unfit))
    near = [home, *(host for host in others if host.holds)]
    far = [host for host in others if not host.holds] if waited >= PATIENCE else []

    def with_room(some: Iterable[Candidate]) -> list[Candidate]:
        return [host for host in some if host.room >= wish.count]

    if wish.group is not None:
        near = rank(wish.group, near)
        if waited >= PATIENCE and (free := with_room(near + far)):
            return Choice(free[0].name, wait=False)
        return Choice(near[0].name, wait=True)
    if free := with_room(near):
        free = _preferring(_preferring(free, lambda host: host.holds), lambda host: host.warm >= wish.count)
        # By chance and not the emptiest, to which every daemon would rush at once.
        return Choice(max(free, key=lambda host: score(seed, host.name, host.room)).name, wait=False)
    if free := with_room(far):
        return Choice(free[0].name, wait=False)
    line = min(rank(seed, _preferring(near, lambda host: host.holds)), key=lambda n: n.queued / n.capacity)
    return Choice(line.name, wait=True)


def choose_for_program(hosts: Sequence[Candidate], seed: str, source: str | None = None) -> str:
    """For `/run_code`, whose few templates every host may as well build.

    The cases of a `source` that must be compiled go to one host while that has room.
    """
    fit = _preferring(hosts, lambda host: not host.unfit)
    if source is not None:
        return rank(source, _preferring(fit, lambda host: host.room > 0))[0].name
    if free := [host for host in fit if host.room > 0]:
        return max(free, key=lambda host: score(seed, host.name, host.room)).name
    return rank(seed, fit)[0].name


def _preferring(hosts: Sequence[Candidate], holds: Callable[[Candidate], bool]) -> list[Candidate]:
    return [host for host in hosts if holds(host)] or list(hosts)
