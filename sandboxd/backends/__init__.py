"""What a sandbox is made of: a Firecracker microVM, or bubblewrap's namespaces."""

from sandboxd.backends.base import Backend, Site


def open_backend(site: Site) -> Backend:
    """The configured backend. Raises HostError where this host cannot run it."""
    if site.config.backend == "bubblewrap":
        from sandboxd.backends.bubblewrap.backend import BubblewrapBackend

        return BubblewrapBackend(site)
    from sandboxd.backends.firecracker.backend import FirecrackerBackend

    return FirecrackerBackend(site)
