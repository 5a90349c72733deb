"""The launcher: the holder unit's process, and the parent of every sandbox.

It outlives the daemon and is not restarted by an upgrade, so its protocol is versioned. Each message is
a line of JSON. A request has `id` and `op`, and its reply has the same `id`, with `error` if it failed.
One whose `id` is null may get none. A message with `exit` reports that a child has ended.
"""

PROTOCOL_VERSION = 1
