"""A daemon of several processes. docs/architecture.md has the design."""

#: Makes the daemon's program a worker. The value is the descriptor of a file with its pickled `Start`.
WORKER_VARIABLE = "SANDBOXD_WORKER"
