"""Who gets room on the host, and when."""
