import asyncio
import time

import pytest

from onceward.http.client import decisions
from onceward.runtime.flow import Step
from tests.http.client.libraries import AsyncHttpx, AsyncHttpx2, Httpx, Httpx2, Requests
from tests.support.scripted import Scripted


@pytest.fixture(params=[Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Requests])
def make(request, stack):
    return lambda **options: request.param(stack, **{"delay": 0} | options)


@pytest.fixture
def peer(stack):
    return stack.enter_context(Scripted())


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were asked for. None is taken."""
    asked = []

    def pause(seconds):
        asked.append(seconds)
        return Step(time.sleep, asyncio.sleep, (0,))

    monkeypatch.setattr(decisions, "pause", pause)
    return asked
