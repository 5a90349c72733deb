"""What an image costs, in disk and in time to its first result. The registry is on loopback."""
