"""Reading a request's query and body."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import HTTPConnection, Request

from onceward.config import bundle, wire
from onceward.errors import InvalidConfig

T = TypeVar("T")


class Named(Struct):
    """Names travel in the query, where a proxy leaves their slashes and dots alone."""

    name: str

    def __post_init__(self) -> None:
        bundle.check_name("a config's name", self.name)


class Caller(Named):
    node: str | None = None
    heartbeat: Annotated[float, Meta(ge=wire.MIN_HEARTBEAT, le=wire.MAX_HEARTBEAT)] = (
        wire.DEFAULT_HEARTBEAT
    )


class Survey(Named):
    brief: bool = False


class Listing(Named):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 50
    before: wire.Version | None = None


class Pair(Named):
    old: wire.Version | None = None
    new: wire.Version | None = None


def read(connection: HTTPConnection, kind: type[T], **more: Any) -> T:
    try:
        return msgspec.convert(dict(connection.query_params) | more, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidConfig(f"the query is wrong: {error}") from None


async def body_of(request: Request, most: int) -> bytes:
    too_large = InvalidConfig(f"the request is too large: the limit is {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large
    return bytes(body)
