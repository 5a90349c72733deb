"""Keep autoscalers from removing a Kubernetes node that has leases. They ignore a DaemonSet's pods."""

from collections.abc import Mapping

from sandboxd.host import journal
from sandboxd.pod.kube import Kube

HOLDS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
#: This annotation lists the holds that the pod has set, so that the pod never removes an operator's own.
OURS = "sandboxd/holds"


def annotation_changes(present: Mapping[str, str], hold: bool) -> dict[str, str | None]:
    ours = [key for key in HOLDS if key in present.get(OURS, "").split(",")]
    if not hold:
        return dict.fromkeys([*ours, OURS] if OURS in present else [])
    added = [key for key in HOLDS if present.get(key) != "true"]
    listed = ",".join(key for key in HOLDS if key in ours + added)
    return {**dict.fromkeys(added, "true"), OURS: listed} if added else {}


def set_hold(kube: Kube, node: str, hold: bool) -> None:
    path = f"/api/v1/nodes/{node}"
    if changes := annotation_changes(kube.get(path)["metadata"].get("annotations", {}), hold):
        kube.patch(path, {"metadata": {"annotations": changes}})
        journal.log("info", "autoscalers", f"autoscalers {'must keep' if hold else 'may remove'} this node")


class Holds:
    def __init__(self, kube: Kube, node: str, linger: float, now: float) -> None:
        self._kube = kube
        self._node = node
        self._linger = linger
        self._busy_at = now
        self._creates = 0
        self._held: bool | None = None

    def observe(self, leased: int, creates: int, now: float) -> None:
        """`creates` shows the leases that came and went since the last call."""
        if busy := bool(leased) or creates != self._creates:
            self._busy_at, self._creates = now, creates
        if (busy or now - self._busy_at >= self._linger) and busy != self._held:
            set_hold(self._kube, self._node, busy)
            self._held = busy
