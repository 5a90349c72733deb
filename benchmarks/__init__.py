"""Benchmarks of the daemon. `python -m benchmarks --help` says how to run them.

To add one, write a module with `run(bench: Bench) -> Report` (see `frame`) and name it here.
One that runs on this machine, with no use for that daemon, sets `NATIVE = True`.
"""

#: Each name's module, in the order in which they run.
BENCHMARKS = {
    "recycle-latency": "recycle.latency",
    "recycle-rates": "recycle.rates",
    "recycle-refill": "recycle.refill",
    "recycle-idle": "recycle.idle",
    "recycle-daemon": "recycle.daemon",
    "recycle-slots": "recycle.slots",
    "recycle-path": "recycle.path",
    "recycle-workers": "recycle.workers",
    "recycle-two-workers": "recycle.two_workers",
    "timing-accuracy": "timing_accuracy",
    "blind-trial": "blind_trial",
    "blind-trial-bubblewrap": "blind_trial_bubblewrap",
    "fair-timeouts": "fair_timeouts",
    "probe-cost": "probe_cost",
    "fork": "fork",
    "parking": "parking",
    "guest-memory": "guest_memory",
    "fork-pause": "fork_pause",
    "fork-tracking": "fork_tracking",
    "docker": "docker_api",
    "test-cases": "cases",
    "labsweep-advice": "labsweep_advice",
    "labsweep-advice-bubblewrap": "labsweep_advice_bubblewrap",
    "labsweep-cliffs": "labsweep_cliffs",
    "labsweep-scale": "labsweep_scale",
    "labsweep-steps": "labsweep_steps",
    "labsweep-steps-bubblewrap": "labsweep_steps_bubblewrap",
    "auto-density": "auto_density",
    "auto-density-bubblewrap": "auto_density_bubblewrap",
    "auto-density-simulated": "auto_density_simulated",
    "images": "images.firecracker",
    "images-pooled": "images.pooled",
    "images-pooled-bubblewrap": "images.pooled_bubblewrap",
    "images-store-bubblewrap": "images.store_bubblewrap",
    "images-cold-bubblewrap": "images.cold_bubblewrap",
    "images-registered": "images.registered",
}
