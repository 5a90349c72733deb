"""What the pod works out for itself. tests/k8s runs it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.errors import HostError
from sandboxd.model.topology import Node, Topology
from sandboxd.pod.holds import HOLDS, annotation_changes
from sandboxd.pod.share import named_by_kubelet, quantity, share_of

# Two nodes of four cores, numbered as on EC2: CPU n's sibling is n + 8.
TOPOLOGY = Topology(
    nodes=tuple(
        Node(id=n, cores=tuple((cpu, cpu + 8) for cpu in range(4 * n, 4 * n + 4)), memory=1, memory_node=n)
        for n in range(2)
    )
)


def status(cpu):
    return {"capacity": {"cpu": "16", "memory": "100Gi"}, "allocatable": {"cpu": cpu, "memory": "83886080Ki"}}


@pytest.mark.parametrize(
    ("allocatable", "named", "cpus"),
    [
        ("16", set(), "0-15"),
        ("15890m", set(), "1-7,9-15"),
        ("13", set(), "2-7,10-15"),
        ("14", {3, 4}, "0-2,5-15"),
    ],
)
def test_sandboxes_keep_off_what_the_kubelet_reserves(allocatable, named, cpus):
    share = share_of(status(allocatable), frozenset(named), TOPOLOGY)
    assert (share.cpus, share.memory, share.memory_fraction) == (cpus, 72 << 30, 0.8)


def test_a_node_with_nothing_left_is_refused():
    with pytest.raises(HostError, match="no core"):
        share_of(status("500m"), frozenset(), TOPOLOGY)


@pytest.mark.parametrize(
    ("text", "value"), [("1500m", 1.5), ("2k", 2000), ("1.5Ki", 1536), ("1e3", 1000), ("1E", 10**18)]
)
def test_quantities(text, value):
    assert quantity(text) == value


@given(st.text("0123456789.eEKim-", max_size=8))
def test_any_text_is_a_quantity_or_a_typed_error(text):
    try:
        assert quantity(text) >= 0
    except HostError as error:
        assert repr(text) in error.message


@pytest.mark.parametrize(
    ("flags", "files", "cpus"),
    [
        ("", {}, set()),
        (
            "--config=/k.yaml",
            {"k.yaml": "kind: x\nreservedSystemCPUs: 0-1,8 # ours\nmaxPods: 3\n"},
            {0, 1, 8},
        ),
        ("--config=/k.yaml", {"k.yaml": "#reservedSystemCPUs: 0-1\n"}, set()),
        ("--fail-swap-on --config /k", {"k": '{"a":1,"reservedSystemCPUs":"2, 3","b":4}'}, {2, 3}),
        (
            "--config=/k --config-dir=/d",
            {"k": "reservedSystemCPUs: '1'", "d/9.conf": "reservedSystemCPUs: '5'"},
            {5},
        ),
        (
            "--config=/k --config-dir=/d",
            {"k": "reservedSystemCPUs: '1'", "d/9.conf": "reservedSystemCPUs: ''"},
            set(),
        ),
        ("--reserved-cpus=7 --config=/k", {"k": "reservedSystemCPUs: '1'"}, {7}),
    ],
)
def test_named_cpus_come_from_the_kubelets_flags_and_files(tmp_path, flags, files, cpus):
    entries = {
        "7/comm": "kubelet-helper\n",
        "9/comm": "kubelet\n",
        "9/cmdline": "\0".join(["/usr/bin/kubelet", *flags.split(), ""]),
        **{f"9/root/{name}": text for name, text in files.items()},
    }
    for name, text in entries.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert named_by_kubelet(tmp_path) == cpus


@given(st.sets(st.sampled_from([*HOLDS, "other"])), st.lists(st.booleans(), max_size=5))
def test_holds_cover_both_autoscalers_and_leave_the_operators_annotations(theirs, holds):
    annotations = dict.fromkeys(theirs, "true")
    for hold in [*holds, False]:
        merged = annotations | annotation_changes(annotations, hold)
        annotations = {key: value for key, value in merged.items() if value is not None}
        assert annotations.keys() >= set(HOLDS) if hold else annotations.keys() == theirs
