"""Find sandboxes by their labels, without a walk over all of them."""

from collections.abc import Mapping

from sandboxd.model.sandbox import SandboxInfo


class LabelIndex:
    def __init__(self) -> None:
        self._by_label: dict[tuple[str, str], dict[str, SandboxInfo]] = {}

    def add(self, info: SandboxInfo) -> None:
        for label in info.labels.items():
            self._by_label.setdefault(label, {})[info.id] = info

    def remove(self, info: SandboxInfo) -> None:
        for label in info.labels.items():
            del (bearers := self._by_label[label])[info.id]
            if not bearers:
                del self._by_label[label]

    def find(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        """Those that have all of `labels`, of which there is at least one."""
        fewest = min((self._by_label.get(label, {}) for label in labels.items()), key=len)
        return [info for info in fewest.values() if labels.items() <= info.labels.items()]
