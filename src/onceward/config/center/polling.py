"""`GET /config`: a pulling node's report, and the update that answers it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from onceward.config import bundle, wire
from onceward.config.center import queries
from onceward.config.center.feed import Feed
from onceward.config.center.replica import Replica
from onceward.config.center.update_cache import Parcel
from onceward.config.wire import Report
from onceward.errors import NotFound
from onceward.runtime import background

_CHUNK = 64 << 10
_PRIVATE = {"Cache-Control": "no-store"}


class _Poll(queries.Caller):
    since_version: wire.Version = 0
    wait: Annotated[float, Meta(ge=0, le=wire.MAX_HEARTBEAT)] = 0.0
    ack: bool = True
    notice: bool = False


class _Waiter(Struct, eq=False):
    woken: asyncio.Event
    is_over: bool = False

    def look(self) -> None:
        self.woken.set()

    def hang_up(self) -> None:
        self.is_over = True
        self.woken.set()


async def answer(replica: Replica, request: Request) -> Response:
    poll = queries.read(request, _Poll)
    report = queries.read(request, Report, version=poll.since_version, heartbeat=False)
    node = None if poll.node is None else bundle.check_name("a node's name", poll.node)
    feed = await replica.feed(poll.name)
    stamp, is_a_report = replica.report_writer.stamp(), poll.ack and "hash" in request.query_params
    if node and is_a_report:
        online_for = poll.wait + wire.silence_limit(poll.heartbeat)
        replica.report_writer.note((feed.name, node), report.checked(), "pull", stamp, online_for)
    if not poll.wait:
        await replica.refresh()  # so that it sees what another replica has just published

    waiter = _Waiter(asyncio.Event())
    leaving = background.in_task(_notice_leaving(request, waiter))
    feed.listeners.add(waiter)
    try:
        parcel = await _await_parcel(feed, node, report, waiter, poll.wait)
    finally:
        feed.listeners.discard(waiter)
        if leaving.done() and node and is_a_report:
            replica.report_writer.note((feed.name, node), report, "pull", stamp, 0)
        leaving.cancel()
    if parcel and poll.notice and len(parcel.body) > wire.MAX_PUSH:
        return Response(parcel.notice, headers=_PRIVATE, media_type="application/json")
    if parcel:
        return _response(parcel, request)
    if not feed.rollout.due(node).version:
        raise NotFound(f"no version of {feed.name} has been released")
    return Response(status_code=304, headers=_PRIVATE)


async def _await_parcel(
    feed: Feed, node: str | None, report: Report, waiter: _Waiter, wait: float
) -> Parcel | None:
    deadline = asyncio.get_running_loop().time() + wait
    with contextlib.suppress(TimeoutError):
        while not waiter.is_over:
            waiter.woken.clear()
            if parcel := await feed.parcel_for(node, report):
                return parcel
            async with asyncio.timeout_at(deadline):
                await waiter.woken.wait()
    return None


async def _notice_leaving(request: Request, waiter: _Waiter) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    waiter.hang_up()


def _response(parcel: Parcel, request: Request) -> Response:
    codings = (part.strip() for part in request.headers.get("accept-encoding", "").split(","))
    is_zipped = "gzip" in codings and len(parcel.zipped) < len(parcel.body)
    body = parcel.zipped if is_zipped else parcel.body
    headers = _PRIVATE | {"Content-Length": str(len(body)), "Content-Type": "application/json"}
    if is_zipped:
        headers["Content-Encoding"] = "gzip"
    if len(body) <= _CHUNK:
        return Response(body, headers=headers)
    return StreamingResponse(_chunks(body), headers=headers)


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    """Written at once, the body would be copied for each node that is slow to read it."""
    for start in range(0, len(body), _CHUNK):
        yield body[start : start + _CHUNK]
        await asyncio.sleep(0)
