"""The Python clients, `sync` and `aio`. What a call does is written once: `blocking` says how."""
