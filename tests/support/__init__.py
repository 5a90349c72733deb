"""What the tests share: daemons to test against, and ways to wait."""
