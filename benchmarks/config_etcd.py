"""From a publish to the last stored ACK of 1,000 nodes, beside etcd with a watch for each."""

import asyncio
import base64
import contextlib

import httpx

from benchmarks.figures import Figure
from benchmarks.fleets import Fleet, Onceward, content, number_in, timed
from benchmarks.harness import Samples
from benchmarks.light_nodes import EtcdNode
from tests.support.servers import Server, free_port, program

TITLE = "From a publish to the last ACK, ms"
NODES, ROUNDS = 1000, 25


class Etcd(Server):
    def command(self):
        self.url, peers = f"http://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        return [
            *("env", "ETCD_UNSUPPORTED_ARCH=arm64", program("etcd"), "--data-dir", "data"),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
            *("--initial-cluster", f"default={peers}"),
        ]

    def ping(self):
        return httpx.get(f"{self.url}/health", trust_env=False).is_success


async def start_watcher(name, finished, port):
    import aetcd

    own_connection = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_http_proxy": 0}
    client = aetcd.Client("127.0.0.1", port, options=own_connection)
    events = await client.watch(b"/config/app")

    async def follow():
        async for event in events:
            await client.put(f"/acks/app/{name}".encode(), b"%d" % event.kv.mod_revision)
            finished(number_in(event.kv.value))

    return asyncio.create_task(follow())


def medians(is_light):
    samples = Samples()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Onceward()).start(NODES, is_light=is_light)
        etcd = stack.enter_context(Etcd())
        start = (EtcdNode.start, [etcd.port]) if is_light else (start_watcher, etcd.port)
        watchers = Fleet(stack, NODES, *start)
        http = stack.enter_context(httpx.Client(base_url=etcd.url, trust_env=False))

        def put(number):
            pair = {"key": b"/config/app", "value": content(number)}
            body = {name: base64.b64encode(data).decode() for name, data in pair.items()}
            http.post("/v3/kv/put", json=body).raise_for_status()
            watchers.wait_for(number)

        for number in range(ROUNDS + 1):
            for name, publish in (("onceward", ours.publish), ("etcd", put)):
                took = timed(publish, number)
                if number:  # the first includes connecting
                    samples.add(name, value=took)
    return samples.median("onceward"), "etcd", samples.median("etcd")


def figures():
    yield Figure("Config to 1,000 nodes", *medians(is_light=False), is_cost=True)
    yield Figure("The center alone, with bare clients", *medians(is_light=True), is_cost=True)
