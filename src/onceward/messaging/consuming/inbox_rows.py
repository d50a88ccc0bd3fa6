"""The inbox's statements."""

import enum
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection, bindparam, func, select

from onceward.messaging.statements import Among, array_of, as_array, by_key
from onceward.messaging.tables import INBOX, AnyRow
from onceward.storage.sql.columns import clock


class State(enum.StrEnum):
    OPEN = enum.auto()
    BATCHED = enum.auto()
    ALONE = enum.auto()
    CLAIMED = enum.auto()
    """Only inside the handlers' transaction, unless one forces a commit. Not on PostgreSQL."""
    DONE = enum.auto()
    DEAD = enum.auto()


MARKS, SETTLED = (State.BATCHED, State.ALONE), (State.DONE, State.DEAD)

_c = INBOX.c
_ROW = select(_c.id, _c.state, _c.token, _c.runs, _c.suspect, _c.marked_at, clock())
_READ = Among(_c.id, lambda rows: _ROW.where(rows))
_LOCK = Among(_c.id, lambda rows: by_key(_ROW.where(rows)).with_for_update(skip_locked=True))
SET = Among(_c.id, lambda rows: by_key(INBOX.update().where(rows)))
MARK = Among(_c.id, lambda rows: by_key(INBOX.update().where(rows)).values(marked_at=clock()))
INSERT = INBOX.insert().values(marked_at=clock())
_EXPIRED = select(_c.id).where(_c.group_id == bindparam("p_group"), _c.expires < bindparam("p_now"))
EXPIRED = _EXPIRED.order_by(_c.expires).limit(bindparam("p_most")).with_for_update(skip_locked=True)
_IS_UNSETTLED = sa.and_(*(_c.state != state.value for state in SETTLED))
_FREE = Among(
    _c.id,
    lambda rows: by_key(select(_c.id).where(rows, _IS_UNSETTLED)).with_for_update(skip_locked=True),
)

# PostgreSQL's usual statements look each id up by itself, as a list would have it scan a table of
# up to ten thousand rows.
_EACH = func.unnest(array_of(_c.id)).table_valued("id").render_derived()
_PLACE: sa.ColumnElement[object] = sa.literal_column("ctid")
_ITS_PLACE = select(_PLACE).select_from(INBOX).where(_c.id == _EACH.c.id).correlate(_EACH)
_GIVEN = ("group_id", "state", "token", "runs", "suspect", "expires")
_NEW_ROWS = select(
    func.unnest(array_of(_c.id)),
    clock(),
    *(bindparam(f"p_{name}", type_=_c[name].type) for name in _GIVEN),
).where(
    ~sa.exists().select_from(_EACH).where(_ITS_PLACE.scalar_subquery().is_not(None)),
    # A mark need only outlive this process.
    func.set_config("synchronous_commit", "off", sa.true()) == "off",
)
_INSERT_ALL = INBOX.insert().from_select(["id", "marked_at", *_GIVEN], _NEW_ROWS)
_INSERT_ALL = _INSERT_ALL.execution_options(preserve_rowcount=True)
_ITS_LOCK = _ITS_PLACE.where(_IS_UNSETTLED).with_for_update(skip_locked=True).scalar_subquery()
_LOCKED_PLACES = func.array(select(_ITS_LOCK).select_from(_EACH).scalar_subquery())
_SET_FREE = INBOX.update().where(sa.any_(_LOCKED_PLACES) == _PLACE)
# A commit reads this cursor to its end, and so fails. That spares a second write of each row.
FORBID_COMMIT = (
    "DECLARE onceward_guard CURSOR WITH HOLD FOR "
    "SELECT current_setting('onceward: a handler must not commit its transaction')"
)
ALLOW_COMMIT = "CLOSE onceward_guard"


def read(db: Connection, ids: Sequence[bytes]) -> dict[bytes, AnyRow]:
    return {row.id: row for row in _READ(db, ids)}


def lock(db: Connection, ids: Sequence[bytes]) -> dict[bytes, AnyRow]:
    """Those that nobody else has locked."""
    return {row.id: row for row in _LOCK(db, ids)} if ids else {}


def insert_if_all_new(db: Connection, ids: Sequence[bytes], values: dict[str, object]) -> bool:
    """For PostgreSQL."""
    given = {f"p_{name}": value for name, value in values.items()}
    return bool(db.execute(_INSERT_ALL, given | as_array(ids)).rowcount)


def set_if_free(db: Connection, ids: Sequence[bytes], **values: object) -> bool:
    """False if any is settled, or locked by another. Then roll back."""
    if db.dialect.name == "postgresql":
        return db.execute(_SET_FREE, values | as_array(ids)).rowcount == len(ids)
    return len(_FREE(db, ids).all()) == len(ids) and bool(SET(db, ids, **values).rowcount)
