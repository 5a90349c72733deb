"""Findings as text, as an HTML page and as config."""
