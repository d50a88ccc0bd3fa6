"""Classifies the errors of each SQL database."""

import enum

from sqlalchemy import exc


class Fault(enum.Enum):
    DUPLICATE = enum.auto()
    LOCKED = enum.auto()
    CONFLICT = enum.auto()  # a deadlock or a serialization failure
    NO_TABLE = enum.auto()
    TABLE_TOO_NEW = enum.auto()  # made after the transaction took its snapshot
    NO_SAVEPOINT = enum.auto()
    NO_STATEMENT = enum.auto()  # one that we had prepared
    ABORTED = enum.auto()  # by an earlier error
    DENIED = enum.auto()


# After one of these at a transaction's end, the same work may commit on a second try.
WORTH_A_RETRY = (
    Fault.LOCKED,
    Fault.CONFLICT,
    Fault.NO_SAVEPOINT,
    Fault.NO_STATEMENT,
    Fault.ABORTED,
)


_FAULTS: dict[object, Fault] = {
    "23505": Fault.DUPLICATE,
    "55P03": Fault.LOCKED,
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "42P01": Fault.NO_TABLE,
    "26000": Fault.NO_STATEMENT,
    "3B001": Fault.NO_SAVEPOINT,
    "25P01": Fault.NO_SAVEPOINT,
    "34000": Fault.NO_SAVEPOINT,  # the cursor that forbids a commit has gone with it
    "25P02": Fault.ABORTED,
    "42501": Fault.DENIED,
    1062: Fault.DUPLICATE,
    1205: Fault.LOCKED,
    1020: Fault.CONFLICT,
    1213: Fault.CONFLICT,
    1146: Fault.NO_TABLE,
    1412: Fault.TABLE_TOO_NEW,
    1684: Fault.TABLE_TOO_NEW,  # another connection is altering it
    1305: Fault.NO_SAVEPOINT,
    1142: Fault.DENIED,
    "database is locked": Fault.LOCKED,
    "no such savepoint": Fault.NO_SAVEPOINT,
    "no such table": Fault.NO_TABLE,
    "UNIQUE constraint failed": Fault.DUPLICATE,
}
# Those of MySQL's errors about a value that its drivers do not all call a DataError.
_MYSQL_VALUE_ERRORS = (1267, 1270, 1271, 1300, 1366, 1406, 1977, 3854, 3988)


def refusal_of_value(error: BaseException) -> str | None:
    """Name the error if it is about a value, which waiting cannot cure. This quotes no value."""
    cause = getattr(error, "orig", None) or error
    code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    if isinstance(first := next(iter(cause.args), None), int):
        code = first
    is_about_value = (
        isinstance(error, exc.DataError)
        or isinstance(cause, UnicodeEncodeError)
        or (code in _MYSQL_VALUE_ERRORS if isinstance(code, int) else str(code).startswith("22"))
    )
    return f"{type(cause).__name__}{f' {code}' if code else ''}" if is_about_value else None


def fault_of(error: BaseException) -> Fault | None:
    if type(error).__module__ == "django.db.utils":
        return _driver_fault(error.__cause__ or error)
    return _driver_fault(error.orig) if isinstance(error, exc.DBAPIError) and error.orig else None


def _driver_fault(error: BaseException) -> Fault | None:
    first = next(iter(error.args), None)
    if isinstance(first, int):
        return _FAULTS.get(first)
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return _FAULTS.get(state or str(first).partition(":")[0])
