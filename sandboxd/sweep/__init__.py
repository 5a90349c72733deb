"""labsweep: measure rollouts against density, find the cliff, and price a training step."""
