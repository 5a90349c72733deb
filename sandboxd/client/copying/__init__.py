"""Copies of files and directories, for both clients and `sandboxctl cp`. They block."""
