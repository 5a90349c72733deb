"""The Python clients. `calls` describes each request once; `sync` and `aio` send them."""
