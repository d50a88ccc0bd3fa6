"""Many real agents in one process."""

import asyncio

from onceward.config.aio import Agent


async def has_no_negative_rate(config):
    return b"-1" not in config.files["limits.json"]


def run_agents(url, token, nodes):
    async def run():
        for node in nodes:
            await Agent(
                "app", node=node, center=url, token=token, check=has_no_negative_rate
            ).start()
        await asyncio.Event().wait()

    asyncio.run(run())
