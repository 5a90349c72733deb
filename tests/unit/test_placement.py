from collections import Counter
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.errors import ConfigError
from sandboxd.host.placement import plan_placement, seat_ceiling
from sandboxd.host.topology import reserve
from sandboxd.model.topology import Node, Placement, Topology
from sandboxd.sweep.plan import LETTERS


def host(nodes, cores, threads):
    """Siblings are numbered a whole host's cores apart, as on EC2."""
    total = nodes * cores
    layout = [
        tuple(tuple(range(n * cores + c, total * threads, total)) for c in range(cores)) for n in range(nodes)
    ]
    topology = Topology(
        nodes=tuple(Node(id=n, cores=on, memory=1, memory_node=n) for n, on in enumerate(layout))
    )
    return reserve(topology, None, set(range(total * threads)))


M8I, M8A = host(3, 32, 2), host(2, 96, 1)


@pytest.mark.parametrize(
    ("letter", "m8i", "m8a"),
    [
        ("A", None, None),
        ("B", 93, 190),
        ("C", 93, ConfigError),
        ("D", 180, 180),
        ("E", 186, 380),
        ("F", 90, 180),
    ],
)
def test_ceilings_on_m8i_and_m8a(letter, m8i, m8a):
    assert seat_ceiling(plan_placement(M8I, LETTERS[letter]), 1) == m8i
    if m8a is ConfigError:
        with pytest.raises(ConfigError, match="needs SMT siblings"):
            plan_placement(M8A, LETTERS[letter])
    else:
        assert seat_ceiling(plan_placement(M8A, LETTERS[letter]), 1) == m8a


@pytest.mark.parametrize(
    ("placement", "first_seats"),
    [
        ("core", [({33, 129}, {33, 129}), ({34, 130}, {34, 130})]),
        ("siblings", [({33}, {129}), ({34}, {130})]),
        ("pinned", [({34}, {33, 129}), ({35}, {33, 129})]),
        ("two-per-core", [({33}, {33}), ({129}, {129})]),
        ("pinned-core", [({34}, {33, 129}), ({35}, {33, 129})]),
    ],
)
def test_seats_on_the_middle_node_of_m8i(placement, first_seats):
    plan = plan_placement(M8I, placement)[1]
    assert [(seat.vcpu, seat.vmm) for seat in plan.seats[:2]] == first_seats
    assert plan.mems == {1}


def test_shared_keeps_to_a_node_and_unpinned_does_not():
    shared, unpinned = (plan_placement(M8A, name)[1] for name in ("shared", "unpinned"))
    assert (shared.cpus, shared.mems) == (set(range(97, 192)), {1})
    assert (unpinned.cpus, unpinned.mems) == (set(range(192)) - {0, 96}, {0, 1})


def test_a_guest_does_not_span_nodes():
    assert seat_ceiling(plan_placement(M8I, "core"), 2) == 45


def test_a_vmm_pool_needs_a_second_core():
    with pytest.raises(ConfigError, match="two usable cores"):
        plan_placement(host(2, 1, 2), "pinned")


@given(st.integers(1, 3), st.integers(2, 40), st.sampled_from([2, 4]), st.sampled_from(get_args(Placement)))
def test_seats_are_exclusive_and_stay_on_their_node(nodes, cores, threads, placement):
    topology = host(nodes, cores, threads)
    for plan in plan_placement(topology, placement).values():
        seats = plan.seats or ()
        assert plan.cpus and not plan.cpus & set(topology.reserved)
        assert all(seat.vcpu and seat.vmm and seat.vcpu | seat.vmm <= plan.cpus for seat in seats)
        assert placement == "unpinned" or plan.cpus <= topology.nodes[plan.node].cpus
        uses = Counter(cpu for seat in seats for cpu in seat.vcpu)
        assert set(uses.values()) <= {1}
        if placement in ("siblings", "pinned", "pinned-core"):
            assert not any(seat.vmm & uses.keys() for seat in seats)
