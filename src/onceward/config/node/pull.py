"""A node's requests to the center: one long poll after another, and large downloads."""

import asyncio
import contextlib
import time
from typing import Any, NoReturn

import httpx
import msgspec

from onceward.config import wire
from onceward.config.access import Access
from onceward.config.node.line import Node, Route
from onceward.config.wire import Fetch, Report, Update
from onceward.errors import NotFound

_DOWNLOAD_TIMEOUT = 60.0


async def fetch(route: Route, node: Node) -> Update | None:
    report = msgspec.structs.replace(node.report(), applying="")
    async with _client(route.access) as client:
        answer = await _ask(client, route, report, _DOWNLOAD_TIMEOUT, ack=False)
    return answer if isinstance(answer, Update) else None


async def hold(route: Route, node: Node, patience: float) -> NoReturn:
    """One request at a time, so that reports arrive in their order."""
    wait, timeout, news = 0.0, patience, asyncio.Event()
    node.on_news = news.set
    before_update: Report | None = None
    async with _client(route.access) as client:
        while True:
            news.clear()
            report, asked_at = node.report(), time.monotonic()
            if before_update and not report.applying:
                if report == before_update:  # asking again at once would bring the same again
                    raise route.access.unreachable("its update could not be taken")
                before_update = None
            held_for = 0 if report.applying else wait
            offered = await _ask(client, route, report, timeout, wait=held_for, notice=True)
            node.hear(offered)
            if offered:
                before_update = report
                await asyncio.sleep(0)  # an update that needs no waiting needs no report of its own
            elif report.applying:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(route.heartbeat):
                        await news.wait()
            else:  # a cache in between may answer a long poll at once
                await asyncio.sleep(asked_at + min(wait, 1) - time.monotonic())
            wait, timeout = route.heartbeat, wire.answer_limit(route.heartbeat)


def _client(access: Access) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        headers=access.headers, verify=access.trust, proxy=access.proxy, trust_env=False
    )


async def _ask(
    client: httpx.AsyncClient, route: Route, report: Report, timeout: float, **more: Any
) -> Update | Fetch | None:
    access, said = route.access, msgspec.to_builtins(report) | {"hash": report.hash}
    query = route.query | {"since_version": said.pop("version", 0)} | said | more
    body = bytearray()
    try:
        url = access.at("config")
        async with client.stream("GET", url, params=query, timeout=timeout) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > wire.MAX_BODY:
                    raise access.unreachable("its answer is larger than any config")
        if response.status_code == 200:
            return wire.read_notice(body)
    except (httpx.HTTPError, OSError, *wire.MALFORMED) as error:
        raise access.unreachable(error) from None
    if response.status_code != 304:
        refusal = access.refusal(response.status_code, body)
        if not isinstance(refusal, NotFound):
            raise refusal
    return None
