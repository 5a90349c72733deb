"""The fleet's part of /metrics: the other hosts, as this one sees them."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from sandboxd.engine.metrics import family
from sandboxd.fleet.peers import Peers


def fleet_metrics(peers: Peers) -> Iterator[Metric]:
    states = Counter(peer.state for peer in peers)
    counts = [(["up"], states["up"]), (["down"], states["down"]), (["lost"], states["lost"])]
    yield family("fleet_peers", "The other hosts.", ["state"], counts)
    accepting = sum(peer.report.accepting for peer in peers.up())
    yield family("fleet_peers_accepting", "Those that are up and take creates.", [], [((), accepting)])
    failing = peers.dns_problem is not None
    yield family("fleet_dns_failing", "Whether `fleet.dns` does not resolve.", [], [((), failing)])
