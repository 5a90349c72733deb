"""Commands in a leased sandbox: each runs at most once, under a fair time-out."""
