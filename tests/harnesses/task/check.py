"""Reports as `pytest -rA` does, which the image lacks."""

import sys

from sums import sum_to

results = {"test_nothing": sum_to(0) == 0, "test_last_counts": sum_to(4) == 10}
for name, passed in results.items():
    print("PASSED" if passed else "FAILED", f"check.py::{name}")
sys.exit(not all(results.values()))
