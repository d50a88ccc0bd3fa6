"""Runs the config demo, and checks the center's status against what the nodes hold."""

import asyncio
import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.table import Table

from onceward.config import Config
from onceward.config.access import Access
from onceward.config.aio import Agent
from onceward.config.answers import Publish, RollBack, Status
from onceward.config.center.server import allow_many_sockets
from onceward.config.publishing.client import AdminClient
from onceward.demo.fleet import Center, Network
from onceward.errors import CenterUnavailable, OncewardError

_NAME, _FILE = "gateway", "limits.json"
_TIMEOUT = 60.0
_HEARTBEAT = 1.0
_STATES = ("applied", "pending", "rejected", "offline")


def show(count: int) -> bool:
    """Return whether every node ended on the newest version, and only canaries saw the bad one."""
    allow_many_sockets()
    console = Console(highlight=False, markup=False)
    console.print(f"A center on SQLite, and {count:,} agents with a WebSocket each.")
    logger = logging.getLogger("onceward")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # each agent would report each fault
        center = Center(stack.enter_context(tempfile.TemporaryDirectory(prefix="onceward-demo-")))
        stack.callback(center.kill)
        center.start()
        client = stack.enter_context(AdminClient(Access(center.url, center.admin_token)))
        with Live(console=console, auto_refresh=False) as live:
            scenario = _Scenario(center, client, count, live)
            asyncio.run(scenario.run())
    console.print("\n" * (not console.is_terminal))  # off a terminal, Live leaves its line open
    outside_canary = len(scenario.saw_bad_version - scenario.canaries)
    if scenario.up_to_date < count or outside_canary:
        console.print(
            f"{count - scenario.up_to_date} nodes are behind, {outside_canary} saw the bad version."
        )
        return False
    console.print(
        f"All {count:,} nodes hold the newest version, and the status says so. "
        f"The bad one reached only its {len(scenario.canaries)} canaries.",
        style="bold green",
    )
    return True


class _Scenario:
    """The demo's steps, each of which adds a row to the table on the screen."""

    def __init__(self, center: Center, client: AdminClient, count: int, live: Live) -> None:
        self._center, self._client, self._count, self._live = center, client, count, live
        self._rows: list[list[str]] = []
        self._rate = 0
        self.saw_bad_version: set[str] = set()
        self.canaries: set[str] = set()
        self.up_to_date = 0

    async def run(self) -> None:
        network_a, network_b = Network(self._center), Network(self._center)
        async with network_a.open() as url_a, network_b.open() as url_b:
            urls = [url_a, url_b, *[self._center.url] * 8]
            agents = [self._agent(f"edge-{n:04}", urls[n % 10]) for n in range(self._count)]
            try:
                for agent in agents:
                    await agent.start()
                await self._steps(network_a, network_b)
                self.up_to_date = sum(agent.files == self._files() for agent in agents)
            finally:
                await asyncio.gather(*(agent.stop() for agent in agents))

    async def _steps(self, network_a: Network, network_b: Network) -> None:
        await self._publish()
        await self._watch("Publish as the nodes connect")
        await self._publish()
        await self._watch("Publish again")

        bad = Publish(files={_FILE: b'{"rate": -1}'}, canary=2)
        await asyncio.to_thread(self._client.change, _NAME, bad)
        status = await self._watch("A bad version, as a 2% canary", _canaries_have_rejected)
        self.canaries = {node.node for node in status.nodes if node.canary}
        await asyncio.to_thread(self._client.change, _NAME, RollBack())
        await self._watch("Roll back")

        network_a.lose_pushes()
        network_b.lose_acks()
        await self._publish()
        await self._watch("10% of pushes, 10% of ACKs lost")

        network_a.lose_pushes()
        await self._publish()
        self._center.kill()
        await asyncio.to_thread(self._center.start)
        await self._watch("kill -9 the center in a publish")

    def _agent(self, node: str, url: str) -> Agent:
        async def check(config: Config) -> bool:
            if is_bad := json.loads(config.files[_FILE])["rate"] < 0:
                self.saw_bad_version.add(node)
            return not is_bad

        token = self._center.node_token
        return Agent(_NAME, node=node, center=url, token=token, check=check, heartbeat=_HEARTBEAT)

    def _files(self) -> dict[str, bytes]:
        return {_FILE: json.dumps({"rate": self._rate}).encode()}

    async def _publish(self) -> None:
        self._rate += 100
        await asyncio.to_thread(self._client.change, _NAME, Publish(files=self._files()))

    async def _watch(self, step: str, is_over: Callable[[Status], bool] | None = None) -> Status:
        began = time.monotonic()
        self._rows.append([])
        while (took := time.monotonic() - began) < _TIMEOUT:
            with contextlib.suppress(CenterUnavailable):
                status = await asyncio.to_thread(self._client.status, _NAME)
                counts = (f"{status.counts[state]:,}" for state in _STATES)
                self._rows[-1] = [step, str(status.version), *counts, f"{took:.1f} s"]
                self._draw()
                if is_over(status) if is_over else status.counts["applied"] == self._count:
                    return status
            await asyncio.sleep(0.1)
        raise OncewardError(f"the nodes did not converge in {_TIMEOUT:.0f} s at: {step}")

    def _draw(self) -> None:
        table = Table("Step", box=None, pad_edge=False)
        for title in ("Ver", *map(str.capitalize, _STATES), "Took"):
            table.add_column(title, justify="right", no_wrap=True)
        for row in self._rows:
            table.add_row(*row)
        self._live.update(table, refresh=True)


def _canaries_have_rejected(status: Status) -> bool:
    return all(node.state == "rejected" for node in status.nodes if node.canary)
