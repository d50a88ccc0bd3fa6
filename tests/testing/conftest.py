import pytest
import sqlalchemy as sa

from tests.support import stores


@pytest.fixture
def ledger(new_store, stack):
    """Gives the URL of a new store with a ledger, and an engine to watch it with, if it is SQL."""

    def make(kind="sqlite", migrated=True):
        if kind not in stores.SQL:
            return new_store(kind), None
        url = new_store(kind, migrated=migrated)
        watch = sa.create_engine(stores.with_driver(url))
        stack.callback(watch.dispose)
        stores.LEDGER.create(watch)
        return url, watch

    return make
