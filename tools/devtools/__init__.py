"""Builds the guest assets, the packages and the test host. Standard library only: it runs before .venv."""
