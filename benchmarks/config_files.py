"""What a node's folder costs with 10 and with 10,000 files: for one changed line, and when idle."""

import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Figure
from onceward.config.access import Access
from onceward.config.answers import Publish
from onceward.config.publishing.client import AdminClient
from onceward.demo.fleet import Center

TITLE = "A node with many files"
ROUNDS, PATIENCE = 3, 300
# Heartbeats are frequent, so that a short idle time has many. The figure is for each one.
HEARTBEAT, IDLE = 0.2, 8


def cpu_ms(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6


def bytes_written(pid):
    """All that the process has passed to write(), to files and sockets alike."""
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


def files_in(folder):
    found = (Path(top, name).lstat() for top, _, names in os.walk(folder) for name in names)
    return {(each.st_ino, each.st_ctime_ns) for each in found}


def with_files(count):
    def publish():
        client.change("app", Publish(files=files))
        deadline = time.monotonic() + PATIENCE
        while not client.brief_status("app", PATIENCE).counts["applied"]:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def change(number):
        before, written, cpu = files_in(live), bytes_written(agent.pid), cpu_ms(agent.pid)
        files[f"d{number}/f{number}.conf"] += b"one more line\n"
        publish()
        cpu, written = cpu_ms(agent.pid) - cpu, bytes_written(agent.pid) - written
        return written, len(files_in(live) - before), cpu

    chance = random.Random(1)
    files = {f"d{n % 100}/f{n}.conf": chance.randbytes(500).hex().encode() for n in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        center, live = Center(folder, None), Path(folder, "live")
        center.start()
        words = "agent", "app", "--node", "n1", "--dir", live, "--heartbeat", str(HEARTBEAT)
        variables = {"ONCEWARD_CENTER": center.url, "ONCEWARD_TOKEN": center.node_token}
        agent = subprocess.Popen(
            [sys.executable, "-m", "onceward", *words],
            env=os.environ | variables,
            stderr=subprocess.DEVNULL,
        )
        try:
            with AdminClient(Access(center.url, center.admin_token)) as client:
                publish()
                changes = [change(number) for number in range(ROUNDS)]
            began = cpu_ms(agent.pid)
            time.sleep(IDLE)
            idle = (cpu_ms(agent.pid) - began) * HEARTBEAT / IDLE
        finally:
            agent.kill()
            agent.wait()
            center.kill()
    return *map(statistics.median, zip(*changes, strict=True)), idle


def figures():
    measures = (
        "one changed line, bytes written",
        "one changed line, files written or touched",
        "one changed line, CPU ms",
        "idle, CPU ms a heartbeat",
    )
    few, many = with_files(10), with_files(10_000)
    for what, ours, base in zip(measures, many, few, strict=True):
        yield Figure(f"10,000 files, {what}", ours, "10 files", base, is_cost=True)
