"""The kernel's interfaces: topology, cgroups, namespaces, processes and the journal."""
