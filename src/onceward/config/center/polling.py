"""`GET /config`, which takes a pulling node's report and answers with its update."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from onceward.config import bundle, labels, wire
from onceward.config.center import queries
from onceward.config.center.feed import Feed
from onceward.config.center.replica import Replica
from onceward.config.center.tokens import Grant
from onceward.config.center.updates import EncodedUpdate
from onceward.config.labels import Labels
from onceward.config.wire import Report
from onceward.runtime import background

_CHUNK_BYTES = 64 << 10
_NO_STORE = {"Cache-Control": "no-store"}


class _PollQuery(queries.NodeQuery):
    since_version: wire.Version = 0
    wait: Annotated[float, Meta(ge=0, le=wire.MAX_HEARTBEAT)] = 0.0
    ack: bool = True
    notice: bool = False


class _Waiter(Struct, eq=False):
    """A long poll that is waiting for its config to change."""

    grant: Grant
    woken: asyncio.Event
    is_over: bool = False

    def check_for_update(self) -> None:
        self.woken.set()

    def disconnect(self) -> None:
        self.is_over = True
        self.woken.set()


async def answer(replica: Replica, request: Request, grant: Grant) -> Response:
    poll = queries.read(request, _PollQuery)
    report = queries.read(request, Report, version=poll.since_version, heartbeat=False)
    node = None if poll.node is None else bundle.check_name("a node's name", poll.node)
    feed = await replica.feed(poll.name, node)
    stamp, is_a_report = replica.report_writer.stamp(), poll.ack and "hash" in request.query_params
    if node and is_a_report:
        online_for = poll.wait + wire.silence_limit(poll.heartbeat)
        replica.report_writer.enqueue(
            (feed.name, node), report.checked(), "pull", poll.labels, stamp, online_for
        )
    if not poll.wait:
        await replica.refresh()  # so that it sees what another replica has just published

    waiter, its_labels = _Waiter(grant, asyncio.Event()), labels.parse(poll.labels)
    disconnected = background.in_task(_watch_for_disconnect(request, waiter))
    feed.listeners.add(waiter)
    try:
        update = await _await_update(feed, node, its_labels, report, waiter, poll.wait)
    finally:
        feed.listeners.discard(waiter)
        if disconnected.done() and node and is_a_report:
            replica.report_writer.enqueue((feed.name, node), report, "pull", poll.labels, stamp, 0)
        disconnected.cancel()
    if grant.is_revoked:
        raise queries.unauthorized()
    purged = feed.rollout.purged
    headers = _NO_STORE | ({wire.PURGED_HEADER: str(purged)} if purged else {})
    if update and poll.notice and len(update.body) > wire.MAX_PUSH_BYTES:
        return Response(update.notice, headers=headers, media_type="application/json")
    if update:
        return _response(update, request, headers)
    if not feed.rollout.due(node, its_labels).version:
        raise HTTPException(404, f"no version of {feed.name} has been released", headers)
    return Response(status_code=304, headers=headers)


async def _await_update(
    feed: Feed, node: str | None, its_labels: Labels, report: Report, waiter: _Waiter, wait: float
) -> EncodedUpdate | None:
    deadline = asyncio.get_running_loop().time() + wait
    with contextlib.suppress(TimeoutError):
        while not waiter.is_over:
            waiter.woken.clear()
            if update := await feed.update_for(node, its_labels, report):
                return update
            async with asyncio.timeout_at(deadline):
                await waiter.woken.wait()
    return None


async def _watch_for_disconnect(request: Request, waiter: _Waiter) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    waiter.disconnect()


def _response(update: EncodedUpdate, request: Request, headers: dict[str, str]) -> Response:
    codings = (part.strip() for part in request.headers.get("accept-encoding", "").split(","))
    is_zipped = "gzip" in codings and len(update.zipped) < len(update.body)
    body = update.zipped if is_zipped else update.body
    headers |= {"Content-Length": str(len(body)), "Content-Type": "application/json"}
    if is_zipped:
        headers["Content-Encoding"] = "gzip"
    if len(body) <= _CHUNK_BYTES:
        return Response(body, headers=headers)
    return StreamingResponse(_chunks(body), headers=headers)


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    """Stream a body. A single write would copy all of it for each node that reads slowly."""
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]
        await asyncio.sleep(0)
