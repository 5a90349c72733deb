"""Which host gets a create: pure functions, with no clock and no I/O."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

#: Seconds that a create waits for its group's or its image's host, before it takes room elsewhere.
PATIENCE = 2.0
# Shares of an image's layers that lie this close count as equal.
_AS_GOOD = 0.1
# How far a host that has the layers may be ahead of the hash's choice: in builds, and in share of its room.
_BUILDS_AHEAD, _FULLER = 2, 0.1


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
    #: The share of the image's bytes that are in its store.
    layers: float = 0.0
    #: Of any template, running or waiting.
    builds: int = 0
    #: It has yet to get the template going, or has failed to.
    unfit: bool = False


@dataclass(frozen=True, slots=True)
class Wish:
    template: str
    count: int = 1
    group: str | None = None
    #: What the create names in place of the template's `vcpus`, `memory` and `disk`.
    size: tuple[tuple[str, int], ...] = ()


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
    ranked = rank(wish.template, _preferring(able, lambda host: not host.unfit))
    near = [host for host in ranked if host.holds] or [_home(ranked, wish.count)]
    far = [host for host in ranked if host not in near] if waited >= PATIENCE else []

    def with_room(some: Iterable[Candidate]) -> list[Candidate]:
        return [host for host in some if host.room >= wish.count]

    if wish.group is not None:
        near = rank(wish.group, near)
        if waited >= PATIENCE and (free := with_room(near) or _best_stocked(with_room(far))):
            return Choice(free[0].name, wait=False)
        return Choice(near[0].name, wait=True)
    if free := with_room(near):
        free = _preferring(free, lambda host: host.warm >= wish.count)
        # By chance and not the emptiest, to which every daemon would rush at once.
        return Choice(max(free, key=lambda host: score(seed, host.name, host.room)).name, wait=False)
    if free := _best_stocked(with_room(far)):
        return Choice(free[0].name, wait=False)
    line = min(rank(seed, near), key=lambda n: n.queued / n.capacity)
    return Choice(line.name, wait=True)


def _home(ranked: Sequence[Candidate], count: int) -> Candidate:
    """For an image that no host has. Without the bounds, the first to have a common base would get all."""
    first = ranked[0]
    usual = 1 - first.room / max(first.ceiling, 1)

    def at_ease(host: Candidate) -> bool:
        ahead = host.ceiling - host.room - usual * host.ceiling
        return (
            host.room >= count
            and host.builds < first.builds + _BUILDS_AHEAD
            and ahead <= max(count, _FULLER * host.ceiling)
        )

    return _best_stocked([first, *filter(at_ease, ranked[1:])])[0]


def _best_stocked(hosts: Sequence[Candidate]) -> list[Candidate]:
    most = max((host.layers for host in hosts), default=0.0)
    return [host for host in hosts if host.layers >= most - _AS_GOOD]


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
