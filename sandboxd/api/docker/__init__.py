"""Docker's Engine API, for the `docker` CLI and docker-py. See docs/docker.md."""
