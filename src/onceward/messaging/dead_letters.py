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
from onceward.storage.sql.columns import blob_fits, blob_in, clock

RETRIED_AT_ONCE = 20
_MAX_ERROR, _MAX_TRACEBACK = 2000, 20_000
_c = DEAD_LETTERS.c


class DeadLetter(msgspec.Struct):
    id: bytes
    group_id: bytes
    group: str
    message: Message
    """As it came from the broker."""
    message_id: str
    error: BaseException | str
    attempts: int


def save(connection: Connection, letter: DeadLetter) -> None:
    """In a transaction. It replaces the letter of an earlier round of attempts."""
    message, error, trace = letter.message, letter.error, ""
    if isinstance(error, BaseException):
        trace = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
        error = f"{type(error).__name__}: {_said_by(error)}"
    if not blob_fits(connection, len(message.body)):
        raise ConfigurationError(
            f"a dead letter of {len(message.body):,} bytes is too large for this database: "
            "raise its max_allowed_packet"
        )
    delete(connection, letter.id)
    connection.execute(
        DEAD_LETTERS.insert().values(failed_at=clock()),
        {
            "id": letter.id,
            "group_id": letter.group_id,
            "group_name": letter.group,
            "topic": message.topic,
            "message_id": _storable(letter.message_id),
            "wire_id": message.id.encode(),
            "partition_key": raw(message.partition_key),
            "headers": headers_as_json(message),
            "body": message.body,
            "error": _storable(error[:_MAX_ERROR]),
            "traceback": "\n".join(map(_storable, trace.splitlines())),
            "attempts": letter.attempts,
        },
    )


def _said_by(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised)"


def _storable(text: str) -> str:
    return readable(text.encode(errors="backslashreplace"))


def delete(connection: Connection, id_: bytes) -> bool:
    return bool(connection.execute(DEAD_LETTERS.delete().where(_c.id == id_)).rowcount)


def make_due(connection: Connection, id_: bytes) -> bool:
    """In a transaction: have the letter's group try it again, with all its attempts."""
    idle = DEAD_LETTERS.update().where(_c.id == id_, _c.due_at.is_(None))
    if not connection.execute(idle.values(due_at=clock())).rowcount:
        return False
    closed = INBOX.update().where(INBOX.c.id == id_, rows_permitting(Event.RETRY))
    connection.execute(closed.values(state=state_after(Event.RETRY), runs=0, token=""))
    return True


def drop(connection: Connection, id_: bytes) -> bool:
    """In a transaction. This also calls off a retry, unless that is in its handler or done."""
    reopened = INBOX.update().where(INBOX.c.id == id_, rows_permitting(Event.DROP))
    connection.execute(reopened.values(state=state_after(Event.DROP)))
    return delete(connection, id_)


def find_due(connection: Connection, groups: Collection[bytes]) -> Sequence[bytes]:
    due = select(_c.id).where(blob_in(_c.group_id, groups), _c.due_at <= clock())
    return connection.scalars(due.order_by(_c.failed_at).limit(RETRIED_AT_ONCE)).all()


def take(connection: Connection, ids: Sequence[bytes], lease: float) -> list[AnyRow]:
    """Those that are still due. They come due again after `lease`, should their taker die."""
    later = DEAD_LETTERS.update().where(_c.due_at <= clock()).values(due_at=clock(lease))
    taken = [id_ for id_ in ids if connection.execute(later.where(_c.id == id_)).rowcount]
    return list(
        connection.execute(select(DEAD_LETTERS).where(blob_in(_c.id, taken)).order_by(_c.failed_at))
    )


def set_lease(connection: Connection, ids: Sequence[bytes], lease: float) -> None:
    taken = DEAD_LETTERS.update().where(blob_in(_c.id, ids), _c.due_at > clock())
    connection.execute(taken.values(due_at=clock(lease)))


def message_of(row: AnyRow) -> Message:
    return decode(row.topic, row.wire_id, row.body, row.partition_key, row.headers)[0]
