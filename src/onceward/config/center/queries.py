"""Parses and validates a request's query, and reads its body."""

import sys
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request

from onceward.config import bundle, labels, wire
from onceward.errors import InvalidConfig

T = TypeVar("T")


class ConfigQuery(Struct):
    """Names are sent in the query, because a proxy may rewrite slashes and dots in a path."""

    name: str

    def __post_init__(self) -> None:
        bundle.check_name("a config's name", self.name)


class NodeQuery(ConfigQuery):
    node: str | None = None
    heartbeat: Annotated[float, Meta(ge=wire.MIN_HEARTBEAT, le=wire.MAX_HEARTBEAT)] = (
        wire.DEFAULT_HEARTBEAT
    )
    labels: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.labels = sys.intern(labels.text_of(labels.parse(self.labels)))


class StatusQuery(ConfigQuery):
    brief: bool = False


class HistoryQuery(ConfigQuery):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 50
    before: wire.Version | None = None


class DiffQuery(ConfigQuery):
    old: wire.Version | None = None
    new: wire.Version | None = None


def read(connection: HTTPConnection, kind: type[T], **more: Any) -> T:
    try:
        return msgspec.convert(dict(connection.query_params) | more, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidConfig(f"the query is wrong: {error}") from None


def unauthorized() -> HTTPException:
    detail = "the token is missing or wrong, or has been revoked"
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def body_of(request: Request, max_bytes: int) -> bytes:
    too_large = InvalidConfig(f"the request is too large: the limit is {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)
