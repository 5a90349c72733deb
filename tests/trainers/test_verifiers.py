from pathlib import Path

import pytest

from tests.support.certificates import certificate
from tests.support.fronts import variables
from tests.support.tls_proxy import tls_proxy

pytestmark = pytest.mark.long


def test_the_e2b_runtime_builds_and_runs_a_sandbox_and_exposes_its_server(
    run_in, image, client, daemon, tmp_path
):
    ca = certificate(tmp_path, "ca")
    with tls_proxy(variables(daemon)["E2B_API_URL"], certificate(tmp_path, "it", "IP:127.0.0.1", ca)) as url:
        over_tls = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "SSL_CERT_FILE": str(ca[0])}
        said = run_in("verifiers", "python", Path(__file__).with_name("in_verifiers.py"), image, **over_tls)
    assert said.splitlines() == [
        r"b'\xff\x00'",
        "3 /app set",
        "program",
        r"b'\xfe\n'",
        "-1",
        r"200 b'\xff\x00'",
    ]
    assert client.list() == []
