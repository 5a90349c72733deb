"""Benchmarks of the daemon in the test host. `python -m benchmarks --help` says how to run them.

To add one, write a module with `run(bench: Bench) -> Report` (see `frame`) and name it here.
"""

#: Each name's module, in the order in which they run.
BENCHMARKS = {
    "timing-accuracy": "timing_accuracy",
    "blind-trial": "blind_trial",
    "fair-timeouts": "fair_timeouts",
    "probe-cost": "probe_cost",
    "fork": "fork",
    "labsweep-cliffs": "labsweep_cliffs",
    "labsweep-scale": "labsweep_scale",
    "labsweep-steps": "labsweep_steps",
    "cold-images": "cold_images",
    "cold-images-bubblewrap": "cold_images_bubblewrap",
}
