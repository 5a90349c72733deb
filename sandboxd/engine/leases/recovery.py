"""At start: take over the leases of an earlier daemon, and clear away all else that it left."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from sandboxd.backends.base import Backend, Image, Site
from sandboxd.background import Background
from sandboxd.engine.catalog.setup import root_of
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases, grant_of
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.engine.records import Change, Held, Leased, Record, Renewed
from sandboxd.engine.supply import Supply
from sandboxd.errors import ConfigError, SandboxLost
from sandboxd.host import journal
from sandboxd.host.launcher import WORKER_LAUNCHER
from sandboxd.host.net.proxy.client import PROXY
from sandboxd.templates.store import Note, Store


async def recover(
    site: Site,
    backend: Backend,
    store: Store,
    notes: Mapping[str, Note],
    clones: Clones,
    reaper: Reaper,
    supply: Supply,
    leases: Leases,
    work: Background,
    counters: Counter[str],
) -> None:
    children = site.launcher.children
    found: dict[str, tuple[Record, Leased, list[Change]]] = {}
    for path in sorted(leases.folder.glob("[!.]*")):
        record = Record(path)
        try:
            if not path.suffix:
                found[path.name] = record, *record.read()
                continue
        except (OSError, ValueError) as error:
            journal.log("error", "bad_record", f"cannot read {path}: {error}", sandbox_id=path.name)
            lost = SandboxLost(f"the daemon restarted, and could not read the sandbox's record {path}")
            leases.record_exit(path.name, lost)
        record.remove()
    for name, (_, terms, _) in found.items():
        if name in children and terms.info.backend != backend.name:
            raise ConfigError(
                f"sandboxes of the {terms.info.backend} backend are still leased",
                "set `backend` back, or end them with `systemctl stop sandboxd`",
            )

    # Their slots count as free, so they must be gone before anything new starts.
    orphans = (children.keys() | set(backend.leftovers())) - (found.keys() & children.keys()) - {PROXY}
    await asyncio.gather(*(reaper.reap(name) for name in orphans if not name.startswith(WORKER_LAUNCHER)))

    for name, (record, terms, changes) in found.items():
        if (process := children.get(name)) is None:
            record.remove()
            await reaper.reap(name)
            if name not in leases.paused:
                ending = await site.launcher.ending(name)
                lost = SandboxLost("the sandbox died between daemons")
                leases.record_missed_exit(terms, clones.exit_reason(ending) if ending else lost)
            continue
        info = terms.info
        clone = clones.adopt(process, _image_of(terms, store, notes), info.slot, info.node, info.stages)
        supply.enter(grant_of(terms))
        clone.watch.leased(info, recovered=True)
        lease = leases.add(terms, record, clone)
        with suppress(IndexError):
            renewed = [change for change in changes if isinstance(change, Renewed)][-1]
            lease.expire_at(renewed.ttl, renewed.expires)
        lease.commands.recover(changes)
        held = next((change.on for change in reversed(changes) if isinstance(change, Held)), False)
        work.start(_end_capture(lease, held, clones, backend, site.config.timeouts.boot))
        record.changes = len(changes)
        counters["recovered"] += 1
        journal.log("info", "recovered", "taken over after a restart of the daemon", sandbox_id=name)


def _image_of(terms: Leased, store: Store, notes: Mapping[str, Note]) -> Image:
    """Enough of it to tell which damage reaches the sandbox."""
    key, note = terms.image_key, notes.get(terms.image_key)
    root = root_of(store, note.layers, note.defaults) if note else None
    blank = Image("", it, store.image(it), terms.recipe) if (it := terms.blank_key) else None
    return Image(terms.info.template, key, store.image(key), terms.recipe, root, blank=blank)


async def _end_capture(lease: Lease, held: bool, clones: Clones, backend: Backend, seconds: float) -> None:
    """Undo what the earlier daemon may have done for a capture."""
    if held:
        async with lease.frozen(backend, seconds):
            pass
    if not lease.is_frozen:  # else a new capture has begun, which ends in the same way
        await clones.restore_memory_limit(lease.clone)
