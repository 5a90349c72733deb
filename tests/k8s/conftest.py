import pytest

from tests.k8s.control_plane import control_plane


@pytest.fixture
def plane(tmp_path):
    with control_plane(tmp_path) as plane:
        print(f"\nexport KUBECONFIG={plane.env['KUBECONFIG']}")
        yield plane
