"""Offer load to a daemon, and save what it measures."""
