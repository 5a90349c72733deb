"""Each placement, read back from the kernel. `make test-placements` runs this on eight CPUs with SMT."""

import re
from typing import get_args

import pytest

from sandboxd import ConfigError
from sandboxd.model.topology import Placement
from sandboxd.model.units import parse_cpu_list

OWNER = "placement test"


def cpu_lists(testhost, pattern):
    return {parse_cpu_list(line) for line in testhost.run(f"cat /sys/devices/system/{pattern}").split()}


def affinities(testhost, pid):
    """Those of the vCPU thread, and of the VMM's own."""
    status = testhost.run(f"cat /proc/{pid}/task/*/status")
    threads = re.findall(r"^Name:\s+([^\n]+).*?^Cpus_allowed_list:\s+(\S+)", status, flags=re.M | re.S)
    (vcpu,) = [parse_cpu_list(cpus) for name, cpus in threads if name.startswith("fc_vcpu")]
    (vmm,) = {parse_cpu_list(cpus) for name, cpus in threads if name in ("firecracker", "fc_api")}
    return vcpu, vmm


def check(placement, seen, cores, nodes):
    vcpus = [vcpu for vcpu, _ in seen]
    for vcpu, vmm in seen:
        if placement == "unpinned":
            assert vcpu == vmm == frozenset().union(*nodes)
            continue
        assert any(vcpu | vmm <= node for node in nodes)
        if placement in ("shared", "core"):
            assert vcpu == vmm and vcpu in (nodes if placement == "shared" else cores)
            continue
        assert len(vcpu) == 1
        if placement == "siblings":
            assert not vcpu & vmm and vcpu | vmm in cores
        elif placement == "two-per-core":
            assert vcpu == vmm
        else:
            assert vmm in cores and not any(vmm & other for other in vcpus)
    on_core = {sum(bool(vcpu & core) for vcpu in vcpus) for core in cores}
    if placement == "two-per-core":
        assert on_core == {2}
    elif placement == "pinned":
        assert on_core == {0, len(min(cores))}
    elif placement not in ("unpinned", "shared"):
        assert max(on_core) == 1
    if placement not in ("unpinned", "shared") and len(min(cores)) > 1:
        assert len(set(vcpus)) == len(vcpus)


def test_threads_run_where_each_placement_says(testhost, client):
    cores = cpu_lists(testhost, "cpu/cpu[0-9]*/topology/thread_siblings_list")
    nodes = cpu_lists(testhost, "node/node*/cpulist")
    lacking = {"siblings"} if len(min(cores)) == 1 else set()
    lacking |= {"pinned", "pinned-core"} if len(cores) == len(nodes) else set()
    try:
        for placement in get_args(Placement):
            settings = {"placement": placement, "pool.size": 0}
            if placement in lacking:
                with pytest.raises(ConfigError, match=f"placement '{placement}' needs"):
                    client.override(OWNER, settings, ttl=600)
                continue
            client.override(OWNER, settings, ttl=600)
            template = client.template("python")
            with client.create_group(
                "python", template.ceiling if template.ceiling_by == "seats" else 1
            ) as group:
                assert group[-1].exec("true").ok
                seen = [affinities(testhost, box.info.pid) for box in group]
            print(placement, [(sorted(vcpu), sorted(vmm)) for vcpu, vmm in seen])
            check(placement, seen, cores, nodes)
    finally:
        client.clear_overrides(OWNER)
