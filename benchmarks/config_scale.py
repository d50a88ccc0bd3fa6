"""A center with up to 50,000 nodes, and what large files cost it."""

import random
import re
import statistics
import time
from pathlib import Path

import httpx

from benchmarks.figures import Figure
from benchmarks.fleets import PATIENCE, Onceward, most_nodes, timed
from onceward.config import Agent
from onceward.config.answers import Publish
from tests.support.relay import Relay
from tests.support.waiting import until

TITLE = "A center with many nodes"
ROUNDS, OUTAGE = 9, 7


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def with_nodes(count, tls=False):
    with Onceward() as ours:
        ours.start(count, tls).publish(0)
        took = statistics.median(timed(ours.publish, number + 1) for number in range(ROUNDS))
        memory, began = peak_megabytes(ours.center.pid), time.perf_counter()
        ours.center.stop()
        stopping = (time.perf_counter() - began) * 1000
        time.sleep(OUTAGE)
        ours.center.start()
        began = time.perf_counter()
        ours.publish(ROUNDS + 1)
        return took, memory, stopping, (time.perf_counter() - began) * 1000


def with_light_nodes(count):
    """With 50,000, real agents would need more processor time than the machine has."""
    with Onceward() as ours:
        ours.start(count, is_light=True).publish(0)
        took = statistics.median(timed(ours.publish, number + 1) for number in range(ROUNDS))
        assert not ours.client.brief_status("app", PATIENCE).nodes
        return took, sum(peak_megabytes(each.pid) for each in ours.centers), len(ours.centers)


def peak_with_old_versions(count):
    """Each node holds another old version of a 16 MiB file, and starts a download that stalls."""
    chance = random.Random(1)
    base = chance.randbytes(12 << 20)
    with Onceward() as ours:
        center = ours.start(2).center
        for _ in range(count + 1):
            ours.client.change("big", Publish(files={"f": base + chance.randbytes(4 << 20)}))
        headers = {"Authorization": f"Bearer {center.node_token}"}
        http = ours.enter_context(httpx.Client(headers=headers, trust_env=False, timeout=PATIENCE))
        for old in ours.client.history("big", count + 1)[1:]:
            query = {"name": "big", "since_version": old.version, "hash": old.hash}
            download = ours.enter_context(http.stream("GET", f"{center.url}/config", params=query))
            download.raise_for_status()
        return peak_megabytes(center.pid)


def bytes_for_one_line(mode):
    """All that the center sends to the node meanwhile, with its framing and heartbeats."""
    chance = random.Random(1)
    lines = [b"deny %s;\n" % chance.randbytes(17).hex().encode() for _ in range(25_000)]
    with Onceward() as ours, Relay(ours.start(2).center.port) as relay:
        options = {"center": f"http://127.0.0.1:{relay.port}", "token": ours.center.node_token}
        ours.client.change("big", Publish(files={"deny.conf": b"".join(lines)}))
        with Agent("big", node="edge", mode=mode, **options) as agent:
            before, lines[12_345] = relay.replied, b"allow all;\n"
            ours.client.change("big", Publish(files={"deny.conf": b"".join(lines)}))
            until(lambda: agent.version == 2)
            return relay.replied - before, len(agent.files["deny.conf"])


def most():
    took, _, _ = with_light_nodes(5000)
    for count in sorted({min(most_nodes(), 50_000), 50_000}):
        ours, memory, centers = with_light_nodes(count)
        name = (
            f"{count:,} bare clients on {'one center' if centers == 1 else f'{centers} replicas'}"
        )
        what = f"{name}, µs a node to the last ACK"
        yield Figure(what, ours / count * 1000, "5,000", took / 5, is_cost=True)
        yield Figure(f"{name}, peak MB", memory)


def old_versions():
    few, many = peak_with_old_versions(8), peak_with_old_versions(32)
    yield Figure("Nodes on 32 old versions, peak MB", many, "on 8", few, is_cost=True)


def figures():
    yield from most()
    yield from old_versions()
    usual = with_nodes(1000)
    measures = "publish to last ACK, ms", "peak MB", "SIGTERM to exit, ms", "all back, ms"
    yield Figure("1,000 nodes, peak MB", usual[1])
    for name, found in (
        ("10,000 nodes", with_nodes(10_000)),
        ("1,000 over TLS", with_nodes(1000, tls=True)),
    ):
        for what, ours, base in zip(measures, found, usual, strict=True):
            yield Figure(f"{name}, {what}", ours, "1,000", base, is_cost=True)
    for mode in ("push", "pull"):
        sent, size = bytes_for_one_line(mode)
        what = f"One changed line, bytes by {mode}"
        yield Figure(what, sent, "the whole file", size, is_cost=True)
