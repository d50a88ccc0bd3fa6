"""One interface over httpx, httpx2 and requests, so that one suite tests them all."""

import asyncio
import contextvars

import httpx
import httpx2
import requests

from onceward.http.client import AsyncRetryTransport, RetryAdapter, RetryTransport
from tests.support.waiting import PATIENCE

NETWORK = (httpx.TransportError, httpx2.TransportError, requests.RequestException)


class Httpx:
    lib = httpx

    def __init__(self, stack, **options):
        transport = RetryTransport(**options)
        self.client = stack.enter_context(
            self.lib.Client(transport=transport, follow_redirects=True)
        )

    def send(self, url, method="POST", body=None, timeout=PATIENCE, **more):
        return self.client.request(method, url, content=body, timeout=timeout, **more)

    def resend(self, request):
        return self.client.send(request)

    def stream(self, url):
        with self.client.stream("POST", url) as response:
            return response.status_code, b"".join(response.iter_bytes())


class AsyncHttpx:
    lib = httpx

    def __init__(self, stack, **options):
        self.run = stack.enter_context(asyncio.Runner()).run
        transport = AsyncRetryTransport(**options)
        self.client = self.lib.AsyncClient(transport=transport, follow_redirects=True)
        stack.callback(lambda: self.run(self.client.aclose()))

    def send(self, url, method="POST", body=None, timeout=PATIENCE, **more):
        async def chunks():
            for chunk in body:
                yield chunk

        content = body if isinstance(body, bytes | None) else chunks()
        sending = self.client.request(method, url, content=content, timeout=timeout, **more)
        return self.run(sending, context=contextvars.copy_context())

    def resend(self, request):
        return self.run(self.client.send(request))

    def stream(self, url):
        async def read():
            async with self.client.stream("POST", url) as response:
                return response.status_code, b"".join([c async for c in response.aiter_bytes()])

        return self.run(read())


class Httpx2(Httpx):
    lib = httpx2


class AsyncHttpx2(AsyncHttpx):
    lib = httpx2


class Requests:
    def __init__(self, stack, **options):
        self.session = stack.enter_context(requests.Session())
        self.session.trust_env = False
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, RetryAdapter(**options))

    def send(self, url, method="POST", body=None, timeout=PATIENCE, **more):
        return self.session.request(method, url, data=body, timeout=timeout, **more)

    def resend(self, request):
        return self.session.send(request)

    def stream(self, url):
        with self.session.post(url, stream=True) as response:
            return response.status_code, b"".join(response.iter_content(1))
