"""A sandbox's network: its link to the host, and the firewall on that link."""
