"""How many sandboxes and commands the host runs at once, from what contention costs them."""
