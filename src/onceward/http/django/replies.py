"""Django's responses: making them of ours, and settling a request by them."""

import functools
from collections.abc import AsyncIterator, Container, Iterable
from http.cookies import SimpleCookie
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpResponse, HttpResponseBase

from onceward.http import responses
from onceward.http.django.streaming import Stream
from onceward.http.exchange import Exchange
from onceward.http.response_buffer import ResponseBuffer
from onceward.http.responses import Response
from onceward.runtime.flow import Flow, run


class _ReplayedCookies(SimpleCookie):
    """Cookies that outer middleware cannot change.

    It takes a replay's client for a new guest, and would delete or replace the session's cookie.
    """

    _replayed: Container[str] = ()

    def __init__(self, cookies: Iterable[str] = ()) -> None:
        super().__init__()
        for cookie in cookies:
            self.load(cookie)
        self._replayed = set(self)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._replayed:
            super().__setitem__(name, value)

    def __getitem__(self, name: str) -> Any:
        morsel = super().__getitem__(name)
        return morsel.copy() if name in self._replayed else morsel  # Django sets attributes on it


def of(ours: Response) -> HttpResponse:
    fields: dict[str, str] = {}
    cookies = []
    for name, value in responses.decoded(ours.headers):  # Django keeps one value for a name
        if name == "set-cookie":
            cookies.append(value)
        else:
            fields[name] = f"{fields[name]}, {value}" if name in fields else value
    response = HttpResponse(ours.body, status=ours.status, headers=fields)
    if cookies:
        response.cookies = _ReplayedCookies(cookies)
    if "content-type" not in fields:
        del response["content-type"]
    return response


def settling(exchange: Exchange, response: Any) -> Flow[HttpResponseBase]:
    """What raises here has settled nothing; the flow that is returned does, now or at its end."""
    status, headers = response.status_code, responses.headers_of(response)
    settle = functools.partial(exchange.settle, status, headers)
    if not response.streaming:
        return _at_once(response, settle(response.content))
    buffer = ResponseBuffer(exchange, status, headers)
    if not exchange.holds_whole_response:
        return Stream(exchange, buffer, settle, response).attach()
    source = response.streaming_content
    if response.is_async:
        async_to_sync(_hold)(buffer, source)
    else:
        for chunk in source:
            buffer.take(chunk)
    body = buffer.finish()
    response.streaming_content = _awaited(buffer.rest()) if response.is_async else buffer.rest()
    return _at_once(response, settle(body))


def add_cookies_at_close(exchange: Exchange, response: Any) -> None:
    """Outer middleware has set its cookies by the time of the close."""

    def add() -> None:
        if response.cookies:
            run(exchange.note_sent(responses.headers_of(response)))

    response._resource_closers.append(add)


async def _hold(buffer: ResponseBuffer, source: AsyncIterator[bytes]) -> None:
    async for chunk in source:
        buffer.take(chunk)


async def _awaited(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


def _at_once(response: Any, settlement: Flow[Response | None]) -> Flow[HttpResponseBase]:
    if not (instead := (yield from settlement)):
        return response  # type: ignore[no-any-return]
    replacement: Any = of(instead)
    replacement._resource_closers += response._resource_closers
    return replacement  # type: ignore[no-any-return]
