"""Nodes in child processes, each with a connection of its own, for the config benchmarks."""

import asyncio
import contextlib
import functools
import gc
import json
import logging
import math
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.light_nodes import OurNode
from onceward.config.access import Access
from onceward.config.aio import Agent
from onceward.config.answers import Publish
from onceward.config.center.server import allow_many_sockets
from onceward.config.publishing.client import AdminClient
from onceward.demo.fleet import Center
from tests.support.servers import certificate

PROCESSES = 2
PATIENCE = 180
_CONTEXT = multiprocessing.get_context("spawn")


def content(number):
    """About 1 KB, with one value that changes."""
    routes = {f"/api/{n}": f"http://10.0.0.{n}:8080" for n in range(30)}
    return json.dumps({"number": number, "routes": routes}).encode()


@functools.lru_cache(maxsize=4)
def number_in(data):
    return json.loads(data)["number"]


def most_nodes():
    """How many connections one process may have on this machine."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**63 - 1000


def _run(start_node, names, pipe, *where):
    done = Counter()

    def finished(number):
        done[number] += 1
        if done[number] == len(names):
            gc.freeze()  # a real node does not have to walk thousands of other nodes' objects
            pipe.send(number)

    async def run():
        nodes = []
        for first in range(0, len(names), 50):
            some = names[first : first + 50]
            nodes += await asyncio.gather(*(start_node(name, finished, *where) for name in some))
            await asyncio.sleep(0.05)
        pipe.send("started")
        await asyncio.Event().wait()

    allow_many_sockets()
    logging.disable()
    gc.set_threshold(20_000)
    uvloop.run(run())


class Fleet:
    def __init__(self, stack, count, start_node, *where):
        self._pipes, processes = [], max(PROCESSES, math.ceil(count / most_nodes()))
        for share in range(processes):
            ours, theirs = _CONTEXT.Pipe()
            names = [f"edge-{n}" for n in range(share, count, processes)]
            process = _CONTEXT.Process(target=_run, args=(start_node, names, theirs, *where))
            process.start()
            stack.callback(process.kill)
            self._pipes.append(ours)
        self.wait_for("started")

    def wait_for(self, word):
        for pipe in self._pipes:
            assert pipe.poll(PATIENCE), f"the nodes never said {word}"
            assert pipe.recv() == word


async def _start_agent(name, finished, options):
    async def on_change(config):
        finished(number_in(config.files["routes.json"]))

    return await Agent("app", node=name, on_change=on_change, **options).start()


class Onceward(contextlib.ExitStack):
    def start(self, count, tls=False, is_light=False):
        """Start one center, or as many replicas as the limit on open files calls for."""
        self.count = count
        folder = self.enter_context(tempfile.TemporaryDirectory())
        pem = str(certificate(Path(folder))) if tls else None
        self.center = center = Center(folder, pem)
        self.callback(self.center.kill)
        self.center.start()
        self.client = self.enter_context(AdminClient(Access(center.url, center.admin_token, pem)))
        options = {"center": center.url, "token": center.node_token, "ca_file": pem}
        self.centers = [center]
        while len(self.centers) * most_nodes() < count:
            self.centers.append(replica := Center(folder))
            replica.admin_token, replica.node_token = center.admin_token, center.node_token
            self.callback(replica.kill)
            replica.start()
        if is_light:
            ports = [each.port for each in self.centers]
            self._fleet = Fleet(self, count, OurNode.start, ports, center.node_token)
        else:
            self._fleet = Fleet(self, count, _start_agent, options)
        return self

    def publish(self, number):
        """Until every ACK is in the database, and has been read back from it."""
        self.client.change("app", Publish(files={"routes.json": content(number)}))
        self._fleet.wait_for(number)
        deadline = time.monotonic() + PATIENCE
        while self.client.brief_status("app", PATIENCE).counts["applied"] < self.count:
            assert time.monotonic() < deadline


def timed(publish, number):
    time.sleep(0.5)  # what the last round left behind is not this one's cost
    began = time.perf_counter()
    publish(number)
    return (time.perf_counter() - began) * 1000
