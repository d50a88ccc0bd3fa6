"""What a Redis failover under load forgets, with and without `replicas=1`."""

import logging

from benchmarks.harness import print_table
from tests.support.failover import fail_over
from tests.support.replicated import ReplicatedCluster, SentinelPair

FAULTS = {"kill -9": 0, "cut off for 1 s, then kill -9": 1}


def main():
    logging.getLogger("redis").addHandler(logging.NullHandler())
    rows = []
    for name, kind in (("Sentinel pair", SentinelPair), ("cluster", ReplicatedCluster)):
        for fault, cut_for in FAULTS.items():
            for replicas in (0, 1):
                with kind() as servers:
                    url = f"{servers.url}?replicas={replicas}"
                    lost = fail_over(servers, url, cut_for, before=3000)
                counts = map(float, (lost.rate, lost.acknowledged, lost.doubled, lost.unknown))
                rows.append([name, fault, str(replicas), *counts, f"{lost.outage:.1f}"])
    head = "calls a second", "acknowledged", "ran twice", "became unknown", "refused for, s"
    print_table(["", "the primary is", "replicas", *head], rows)
