"""sandboxd in a Kubernetes pod: what systemd's units and `sandboxctl setup` do on a plain host."""
