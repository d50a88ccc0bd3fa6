"""A savepoint that costs no round trip, where it would be its transaction's first statement.

Rolling back to there undoes the same as ROLLBACK does, and there is nothing to release. SQLAlchemy
still needs its nested transaction, so that a session undoes only what it did inside.
"""

import contextlib
from collections.abc import Iterator

from sqlalchemy import Connection

_IDLE = 0  # libpq's
_THE_START = "onceward_start"


@contextlib.contextmanager
def elide_first_savepoint(connection: Connection) -> Iterator[None]:
    """Around `begin_nested`. Only psycopg tells that the server has begun nothing."""
    if not connection.in_transaction():
        connection.begin()  # whose hooks may send statements
    wire = getattr(connection.connection.driver_connection, "pgconn", None)
    if not (wire and wire.transaction_status == _IDLE) or connection.in_nested_transaction():
        yield
        return
    vars(connection)["_savepoint_impl"] = lambda name=None: _stand_in(connection)
    try:
        yield
    finally:
        vars(connection).pop("_savepoint_impl", None)


def _stand_in(connection: Connection) -> str:
    shadows = vars(connection)

    def release(name: str) -> None:
        if name == _THE_START:
            del shadows["_release_savepoint_impl"], shadows["_rollback_to_savepoint_impl"]
        else:
            Connection._release_savepoint_impl(connection, name)

    def roll_back(name: str) -> None:
        if name != _THE_START:
            return Connection._rollback_to_savepoint_impl(connection, name)
        release(name)
        if not connection.invalidated:
            connection.exec_driver_sql("ROLLBACK")
        return None

    del shadows["_savepoint_impl"]
    shadows.update(_release_savepoint_impl=release, _rollback_to_savepoint_impl=roll_back)
    return _THE_START
