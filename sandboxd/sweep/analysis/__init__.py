"""From samples to findings. It needs no daemon."""
