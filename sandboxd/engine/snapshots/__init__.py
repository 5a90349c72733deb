"""Fork, checkpoint and pause. Each captures a running sandbox, to start others from."""
