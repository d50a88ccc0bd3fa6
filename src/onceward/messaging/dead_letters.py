"""Dead letters: messages that a group or a relay has given up on."""

import traceback
from collections.abc import Collection, Sequence

import msgspec
from sqlalchemy import Connection, select

from onceward.errors import ConfigurationError
from onceward.keys.identity import readable
from onceward.messaging.lifecycle import Event, rows_permitting, state_after
from onceward.messaging.message import Message, decode, headers_as_json, raw
from onceward.messaging.tables import DEAD_LETTERS, INBOX, AnyRow
from onceward.storage.sql.columns import blob_in, clock
from onceward.storage.sql.dialects import blob_fits

RETRIED_AT_ONCE = 20
_MAX_ERROR_CHARS, _MAX_TRACEBACK_CHARS = 2000, 20_000
_c = DEAD_LETTERS.c


class DeadLetter(msgspec.Struct):
    id: bytes
    group_id: bytes
    group: str
    message: Message
    """The message as it came from the broker."""
    message_id: str
    """The id that the group knows it by, which a consumer's `message_id` may have chosen."""
    error: BaseException | str
    attempts: int


def save(db: Connection, dead_letter: DeadLetter) -> None:
    """Store a dead letter in the caller's transaction, in place of any earlier one of its id."""
    message, error, trace = dead_letter.message, dead_letter.error, ""
    if isinstance(error, BaseException):
        trace = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARS:]
        error = f"{type(error).__name__}: {_text_of(error)}"
    if not blob_fits(db, len(message.body)):
        raise ConfigurationError(
            f"a dead letter of {len(message.body):,} bytes is too large for this database: "
            "raise its max_allowed_packet"
        )
    delete(db, dead_letter.id)
    db.execute(
        DEAD_LETTERS.insert().values(failed_at=clock()),
        {
            "id": dead_letter.id,
            "group_id": dead_letter.group_id,
            "group_name": dead_letter.group,
            "topic": message.topic,
            "message_id": _storable(dead_letter.message_id),
            "wire_id": message.id.encode(),
            "partition_key": raw(message.partition_key),
            "headers": headers_as_json(message),
            "body": message.body,
            "error": _storable(error[:_MAX_ERROR_CHARS]),
            "traceback": "\n".join(map(_storable, trace.splitlines())),
            "attempts": dead_letter.attempts,
        },
    )


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised)"


def _storable(text: str) -> str:
    return readable(text.encode(errors="backslashreplace"))


def delete(db: Connection, id_: bytes) -> bool:
    return bool(db.execute(DEAD_LETTERS.delete().where(_c.id == id_)).rowcount)


def make_due(db: Connection, id_: bytes) -> bool:
    """Have a dead letter's group try it again with all its attempts. Call it in a transaction."""
    not_due = DEAD_LETTERS.update().where(_c.id == id_, _c.due_at.is_(None))
    if not db.execute(not_due.values(due_at=clock())).rowcount:
        return False
    row = INBOX.update().where(INBOX.c.id == id_, rows_permitting(Event.RETRY))
    db.execute(row.values(state=state_after(Event.RETRY), runs=0, token=""))
    return True


def drop(db: Connection, id_: bytes) -> bool:
    """Delete a dead letter, and call off a retry that has not begun. Call it in a transaction."""
    row = INBOX.update().where(INBOX.c.id == id_, rows_permitting(Event.DROP))
    db.execute(row.values(state=state_after(Event.DROP)))
    return delete(db, id_)


def find_due(db: Connection, group_ids: Collection[bytes]) -> Sequence[bytes]:
    """Return the ids of the oldest dead letters that these groups should retry now."""
    due = select(_c.id).where(blob_in(_c.group_id, group_ids), _c.due_at <= clock())
    return db.scalars(due.order_by(_c.failed_at).limit(RETRIED_AT_ONCE)).all()


def take(db: Connection, ids: Sequence[bytes], lease: float) -> list[AnyRow]:
    """Lease and return those that are still due. They come due again if the lease runs out."""
    lease_due = DEAD_LETTERS.update().where(_c.due_at <= clock()).values(due_at=clock(lease))
    taken = [id_ for id_ in ids if db.execute(lease_due.where(_c.id == id_)).rowcount]
    return list(
        db.execute(select(DEAD_LETTERS).where(blob_in(_c.id, taken)).order_by(_c.failed_at))
    )


def set_lease(db: Connection, ids: Sequence[bytes], lease: float) -> None:
    """Have the leases of dead letters that were taken end in `lease` seconds."""
    taken = DEAD_LETTERS.update().where(blob_in(_c.id, ids), _c.due_at > clock())
    db.execute(taken.values(due_at=clock(lease)))


def message_of(row: AnyRow) -> Message:
    return decode(row.topic, row.wire_id, row.body, row.partition_key, row.headers)[0]
