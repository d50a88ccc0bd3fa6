"""Doing SQL work again after the faults that pass by themselves."""

import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Dialect, exc

from onceward.errors import OncewardError
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow
from onceward.storage.base import Store
from onceward.storage.sql import faults, schema
from onceward.storage.sql.faults import Fault

T = TypeVar("T")

_PASSING = (Fault.LOCKED, Fault.CONFLICT, Fault.NO_TABLE, Fault.TABLE_TOO_NEW)
_SOON = Schedule(attempts=None, delay=0.005, max_delay=0.01)
_MIN_TRY = 0.6


def retry_transient(
    attempt: Callable[[], Flow[T]], store: Store, dialect: Dialect, deadline: float
) -> Flow[T]:
    """Any fault that stays becomes StoreUnavailable. Each attempt must `schema.ensure`."""
    tables_were_missing = False

    def is_passing(error: Exception) -> bool:
        nonlocal tables_were_missing
        fault = faults.fault_of(error)
        if fault is Fault.NO_TABLE:
            if tables_were_missing:
                raise schema.missing("this connection cannot see them") from None
            tables_were_missing = True
            schema.forget(dialect)
        stale = isinstance(error, exc.DBAPIError) and error.connection_invalidated
        return (stale or fault in _PASSING) and time.monotonic() < deadline - _MIN_TRY

    try:
        return (yield from _SOON.repeat(attempt, is_passing))
    except OncewardError:
        raise
    except Exception as error:
        raise store.unavailable(error) from None
