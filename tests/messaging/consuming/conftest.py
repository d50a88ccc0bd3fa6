"""Fixtures for the consumer's tests."""

import pytest

from onceward.messaging.consuming import batch, worker
from tests.support.waiting import PATIENCE


@pytest.fixture(autouse=True)
def whole_batches(monkeypatch):
    """Lift the time limit of a batch, so that a busy machine cuts none short."""
    for module in (batch, worker):
        monkeypatch.setattr(module, "MAX_BATCH_SECONDS", PATIENCE)
