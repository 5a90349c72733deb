import re
import subprocess

import pytest

from sandboxd.version import __version__
from tests.support.local import CHECKOUT

pytestmark = pytest.mark.long


def test_lintian_finds_no_error(built):
    debs = built(f"*_{__version__}_*.deb")
    done = subprocess.run(["lintian", "--fail-on", "error", *debs], capture_output=True, text=True)
    assert len(debs) == 2 and done.returncode == 0, done.stdout + done.stderr
    assert not re.search("groff|manual-page|mismatched-override", done.stdout), done.stdout


def test_rpmlint_finds_no_error(built):
    argv = ["rpmlint", "--config", CHECKOUT / "packaging/rpm/rpmlint.toml", *built(f"*-{__version__}-*.rpm")]
    said = subprocess.run(argv, capture_output=True, text=True).stdout
    assert "2 packages and 0 specfiles checked; 0 errors" in said, re.findall(".* E: .*", said) or said
