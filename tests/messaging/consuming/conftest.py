"""Fixtures for the consumer's tests."""

import pytest

from onceward.messaging.consuming import runners
from tests.support.waiting import PATIENCE


@pytest.fixture(autouse=True)
def whole_batches(monkeypatch):
    """Lift the time limit of a job, so that a busy machine cuts none short."""
    monkeypatch.setattr(runners, "MAX_JOB_SECONDS", PATIENCE)
