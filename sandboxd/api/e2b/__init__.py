"""E2B's API, for its unmodified SDK: the control calls, and those that it sends to `envd` in a sandbox."""
