"""Where each operation's time went: the probes, the accounting, the history and its diagnosis."""
