"""Which layers to merge, where an image has more than a sandbox can mount."""

from collections.abc import Sequence


def group(sizes: Sequence[int], most: int) -> list[range]:
    """At most `most` runs of neighbours. A merge is a copy, so the smallest pairs go first, from the top.

    A large layer then stays shared wherever it lies, and images with one base mostly get the same merges.
    """
    runs = [(range(number, number + 1), size) for number, size in enumerate(sizes)]
    while len(runs) > most:
        at = min(reversed(range(len(runs) - 1)), key=lambda at: runs[at][1] + runs[at + 1][1])
        (lower, one), (upper, other) = runs[at : at + 2]
        runs[at : at + 2] = [(range(lower.start, upper.stop), one + other)]
    return [run for run, _ in runs]
