"""The proxy behind host names in a policy: one process for the host, without privileges.

A slot's rules redirect the guest's look-ups and connections to two sockets in the slot's namespace, which the
daemon makes and hands over. The proxy is the holder's child, so its connections outlast a restart of the
daemon. Without the proxy, nothing listens there and every name is closed.
"""
