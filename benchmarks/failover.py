"""What a Redis failover under load forgets, by default and with `replicas=0`."""

import logging

from benchmarks.figures import Figure
from tests.support.failover import fail_over
from tests.support.replicated import ReplicatedCluster, SentinelPair
from tests.support.waiting import until

TITLE = "A Redis failover"
FAULTS = {"killed": 0, "cut off and killed": 1}
MEASURES = {
    "ran twice": "doubled",
    "became unknown": "unknown",
    "calls a second before": "rate",
    "refused for, s": "outage",
}


def figures():
    logging.getLogger("redis").addHandler(logging.NullHandler())
    for name, kind in (("Sentinel", SentinelPair), ("Cluster", ReplicatedCluster)):
        for fault, cut_for in FAULTS.items():
            ours, plain = (losses(kind, query, cut_for) for query in ("", "?replicas=0"))
            for what, field in MEASURES.items() if cut_for else [("ran twice", "doubled")]:
                both = getattr(ours, field), "replicas=0", getattr(plain, field)
                yield Figure(f"{name}, {fault}: {what}", *both, is_cost=field != "rate")


def losses(kind, query, cut_for):
    with kind() as servers:
        # A replica that says it is in step may get no write for up to a second more.
        primary = servers.primary.client
        primary.publish("hello", "")
        until(lambda: primary.info()["slave0"]["offset"])
        return fail_over(servers, servers.url + query, cut_for, before=3000)
