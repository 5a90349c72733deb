import json
import subprocess

from tests.support.local import BIN


def test_a_sweep_of_microvms_keeps_timing_and_memory_and_puts_the_daemon_back(testhost, client, tmp_path):
    before = client.status().settings
    options = (
        "--densities=2",
        "--samples=2",
        "--rounds=1",
        "--repeats=1",
        "--iterations=1000",
        "--mode=barrier",
    )
    printed = subprocess.check_output(
        [BIN / "labsweep", "run", *options, "--out", tmp_path, "--json"], env=testhost.env
    )
    findings = json.loads(printed)
    (cell,) = findings["configs"]["shared"]["cells"]
    assert findings["provenance"]["backend"] == "firecracker"
    assert (cell["samples"], cell["errors"], cell["changed_verdicts"]) == (2, 0, 0)
    assert (tmp_path / "samples.csv").read_text().count(",pass,") == 4
    assert cell["working_memory"]["pss"] > cell["working_memory"]["private"] > cell["idle_memory"]["private"]
    assert {"create", "destroy", "dispatch"} < cell["tail_causes_ms"].keys()
    assert (client.status().settings, client.status().overridden_by) == (before, None)
