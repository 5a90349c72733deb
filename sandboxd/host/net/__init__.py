"""A sandbox's network: its tap, its link to the host, and the firewall between them."""
