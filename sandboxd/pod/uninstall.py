"""Helm's pre-delete hook. A pod that ends must leave its sandboxes, so cleaning is one last rollout."""

import time
from pathlib import Path
from typing import Any

from sandboxd.errors import HostError
from sandboxd.model.units import format_duration
from sandboxd.pod.kube import Kube

CLEANED = Path("/tmp/cleaned")
_CLEANER = {
    "name": "sandboxd",
    "args": ["clean"],
    "lifecycle": None,
    "startupProbe": None,
    "livenessProbe": None,
    "readinessProbe": {"httpGet": None, "exec": {"command": ["test", "-e", str(CLEANED)]}},
}


def clean_every_node(kube: Kube, name: str, timeout: float) -> None:
    path = f"/apis/apps/v1/namespaces/{kube.namespace}/daemonsets/{name}"
    at_once = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%"}}
    change = {
        "minReadySeconds": 0,
        "updateStrategy": at_once,
        "template": {"spec": {"containers": [_CLEANER]}},
    }
    deadline = time.monotonic() + timeout
    daemon_set = kube.patch(path, {"spec": change})
    while not _rolled_out(daemon_set):
        if time.monotonic() > deadline:
            raise HostError(
                f"not every node was cleaned within {format_duration(timeout)}",
                "see which pods are not ready; `helm uninstall --no-hooks` leaves those nodes as they are",
            )
        time.sleep(1)
        daemon_set = kube.get(path)


def _rolled_out(daemon_set: Any) -> bool:
    status = daemon_set["status"]
    counts = {
        status.get(key, 0) for key in ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady")
    }
    return status.get("observedGeneration") == daemon_set["metadata"]["generation"] and len(counts) == 1
