import os

import pytest

from sandboxd.errors import ConfigError
from sandboxd.host.topology import read_topology, reserve
from sandboxd.model.topology import Cache
from sandboxd.model.units import GIB, MIB, format_cpu_list, parse_cpu_list


def write_sysfs(root, nodes, *, smt_gap=0, offline="", l3=None, distances=None):
    """`nodes` maps an id to its CPU list and GiB. Siblings are `smt_gap` apart; `l3` lists who shares one."""
    present = {cpu for cpus, _ in nodes.values() for cpu in parse_cpu_list(cpus)}
    online = present - parse_cpu_list(offline)
    files = {"cpu/present": format_cpu_list(present), "cpu/online": format_cpu_list(online)}
    for node, (cpus, gib) in nodes.items():
        files[f"node/node{node}/cpulist"] = cpus
        files[f"node/node{node}/meminfo"] = (
            f"Node {node} MemTotal:  {gib << 20} kB\nNode {node} MemFree: 1 kB"
        )
        files[f"node/node{node}/distance"] = (distances or {}).get(node, "")
    for cpu in online:
        siblings = format_cpu_list({cpu % smt_gap, cpu % smt_gap + smt_gap} & online if smt_gap else {cpu})
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        caches = [(1, "Data", "48K", siblings), (2, "Unified", "2048K", siblings)] if l3 else []
        caches += [(3, "Unified", "32768K", cpus) for cpus in l3 or [] if cpu in parse_cpu_list(cpus)]
        for index, cache in enumerate(caches):
            for name, value in zip(("level", "type", "size", "shared_cpu_list"), cache, strict=True):
                files[f"cpu/cpu{cpu}/cache/index{index}/{name}"] = value
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def everything(topology):
    return {cpu for node in topology.nodes for cpu in node.cpus}


def test_m8i_has_three_nodes_of_sibling_pairs_under_one_l3(tmp_path):
    nodes = {0: ("0-31,96-127", 256), 1: ("32-63,128-159", 256), 2: ("64-95,160-191", 256)}
    topology = read_topology(write_sysfs(tmp_path, nodes, smt_gap=96, l3=["0-191"]))
    assert [(n.id, n.memory, n.memory_node) for n in topology.nodes] == [(n, 256 * GIB, n) for n in range(3)]
    assert topology.nodes[1].cores == tuple((cpu, cpu + 96) for cpu in range(32, 64))
    assert topology.caches[:96] == tuple(Cache(2, 2 * MIB, (cpu, cpu + 96)) for cpu in range(96))
    assert topology.caches[96:] == (Cache(3, 32 * MIB, tuple(range(192))),)

    reserved = reserve(topology, None, everything(topology))
    assert reserved.reserved == (0, 32, 64, 96, 128, 160)
    assert [len(node.cores) for node in reserved.usable()] == [31, 31, 31]


def test_m8a_has_192_cores_without_siblings(tmp_path):
    topology = read_topology(write_sysfs(tmp_path, {0: ("0-95", 384), 1: ("96-191", 384)}))
    assert [core for node in topology.nodes for core in node.cores] == [(cpu,) for cpu in range(192)]
    assert reserve(topology, None, everything(topology)).reserved == (0, 96)


def test_offline_cpus_belong_to_no_core_or_cache(tmp_path):
    topology = read_topology(write_sysfs(tmp_path, {0: ("0-7", 8)}, smt_gap=4, offline="3,5,7", l3=["0-7"]))
    assert topology.nodes[0].cores == ((0, 4), (1,), (2, 6))
    assert topology.offline == (3, 5, 7)
    assert topology.caches[-1].cpus == (0, 1, 2, 4, 6)
    assert reserve(topology, {0, 3}, everything(topology)).reserved == (0,)


def test_a_node_without_cpus_runs_nothing(tmp_path):
    topology = read_topology(write_sysfs(tmp_path, {0: ("0-1", 8), 1: ("", 64), 10: ("2-3", 8)}))
    assert [node.id for node in topology.nodes] == [0, 1, 10]
    assert [node.id for node in reserve(topology, None, everything(topology)).usable()] == [0, 10]


def test_a_node_without_memory_uses_the_nearest(tmp_path):
    nodes = {0: ("0-1", 8), 2: ("2-3", 0), 8: ("4-5", 8)}
    topology = read_topology(write_sysfs(tmp_path, nodes, distances={2: "32 10 12"}))
    assert [node.memory_node for node in topology.nodes] == [0, 8, 8]


def test_a_kernel_without_numa_has_one_node(tmp_path):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/online").write_text("0-1\n")
    (node,) = read_topology(tmp_path).nodes
    assert (node.id, node.cores) == (0, ((0,), (1,)))
    assert node.memory > 0


def test_this_machine_has_the_cpus_that_we_run_on():
    assert os.sched_getaffinity(0) <= everything(read_topology())


@pytest.mark.parametrize(
    ("cpus", "wanted", "allowed", "reserved"),
    [
        ("0-2", None, "0-2", ""),
        ("0-3", None, "0-3", "0"),
        ("0-3", set(), "0-3", ""),
        ("0-3", {2, 3}, "0-3", "2-3"),
        ("0-7", None, "4-7", "0-3"),
        ("0-7", None, "0", "1-7"),
        # Two CPUs of a large host are a small host.
        ("0-7", None, "0-1", "2-7"),
    ],
)
def test_reserved_cpus(tmp_path, cpus, wanted, allowed, reserved):
    topology = read_topology(write_sysfs(tmp_path, {0: (cpus, 8)}))
    assert format_cpu_list(reserve(topology, wanted, parse_cpu_list(allowed)).reserved) == reserved


def test_impossible_reservations_are_refused(tmp_path):
    topology = read_topology(write_sysfs(tmp_path, {0: ("0-3", 8)}))
    with pytest.raises(ConfigError, match="CPU 9, which this host lacks; choose from 0-3"):
        reserve(topology, {0, 9}, everything(topology))
    with pytest.raises(ConfigError, match="leaves no CPU"):
        reserve(topology, {0, 1, 2, 3}, everything(topology))
