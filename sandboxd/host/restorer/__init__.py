"""Restorers: a process on each NUMA node that populates its jails, loads its snapshots and deletes the jails.

This is most of a cycle's work, and in the daemon all of it would need the one interpreter's lock. Each
message is a line of JSON: `[id, op, *arguments]`, answered by `[id, result, errno]`. A restorer has no state
and ends with its daemon, so the protocol needs no version.
"""
