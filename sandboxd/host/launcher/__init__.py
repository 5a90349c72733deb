"""The launcher: the holder unit's process, and the parent of every sandbox.

The launcher outlives the daemon and its upgrades, so its protocol is versioned. Each message is
a line of JSON. A request has `id` and `op`, and its reply has the same `id`, with `error` if it failed.
A request whose `id` is null may get no reply. A message with `exit` reports that a child has ended.
"""

PROTOCOL_VERSION = 1
#: With a worker's number, the name of that worker's own launcher among the holder's children.
WORKER_LAUNCHER = "launcher-"
