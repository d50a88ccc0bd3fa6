"""Writing a message in its sender's transaction."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, bindparam, exc, func

from onceward.errors import InvalidMessage
from onceward.messaging.message import Message, compose, headers_as_json, raw
from onceward.messaging.outbox.wakeups import CHANNEL
from onceward.messaging.tables import OUTBOX
from onceward.storage.sql import dialects, faults, schema, texts
from onceward.storage.sql.adapters import Db, blocking_transaction_of
from onceward.storage.sql.adapters.sqlalchemy import check_send
from onceward.storage.sql.faults import Fault
from onceward.storage.sql.transactions import CallerTransaction

_MAP = "schema_translate_map"
_UNSEEN = "they are newer than this transaction, or not on its search_path"
_COLUMNS = ("topic", "id", "partition_key", "headers", "body")
_INSERT = OUTBOX.insert().values({name: bindparam(name) for name in _COLUMNS}).inline()
_NOTIFY = func.pg_notify(CHANNEL, OUTBOX.c.topic)
_NOTIFYING = _INSERT.returning(_NOTIFY)


def send(
    db: Db,
    topic: str,
    body: object,
    *,
    partition_key: object = None,
    id: object = None,
    headers: Mapping[str, str] | None = None,
    notify: bool = True,
) -> str:
    """Send a message if and only if `db` commits, and return its id.

    `body` is bytes, or a value that is sent as JSON. `notify=False` leaves PostgreSQL's readers
    to find the message by polling.
    """
    given = blocking_transaction_of(db)
    return given.call(write, given, compose(topic, body, partition_key, id, headers), notify)


def write(db: CallerTransaction, message: Message, notify: bool) -> str:
    connection = db.connection()
    check_send(connection)
    dialects.require_transaction(connection, "send", "db", ", or use a Producer")
    # A connection may have turned to a tenant's schema, whose outbox no relay would read.
    theirs, usual = (
        each.get_execution_options().get(_MAP) for each in (connection, connection.engine)
    )
    connection.execution_options(schema_translate_map=usual)
    try:
        _insert_with_tables(connection, message, notify)
    finally:
        connection.execution_options(schema_translate_map=theirs)
    return message.id


def _insert_with_tables(connection: Connection, message: Message, notify: bool) -> None:
    # On PostgreSQL, an error ends the caller's transaction.
    for is_last_try in (connection.dialect.name == "postgresql", True):
        schema.ensure(connection, schema.OUTBOX)
        try:
            insert(connection, [message], notify)
            return
        except exc.DBAPIError as error:
            error.hide_parameters = True
            if faults.fault_of(error) not in (Fault.NO_TABLE, Fault.TABLE_TOO_NEW):
                raise
            schema.forget(connection.dialect)
            if is_last_try:
                raise schema.missing(_UNSEEN) from None


def insert(connection: Connection, messages: Sequence[Message], notify: bool = True) -> None:
    """Insert one topic's messages in order, with one statement."""
    notifies, writer = (
        notify and connection.dialect.name == "postgresql",
        texts.TextWriter(connection),
    )
    rows = [_row_of(message, writer) for message in messages]
    try:
        if len(rows) == 1 and isinstance(rows[0]["id"], str):
            connection.execute(_NOTIFYING if notifies else _INSERT, rows[0]).close()
        else:
            statement = OUTBOX.insert().values(rows).inline()
            connection.execute(statement.returning(_NOTIFY) if notifies else statement).close()
    except (exc.StatementError, UnicodeError) as error:
        if cause := faults.refusal_of_value(error):
            raise InvalidMessage(
                f"the database's encoding or the connection's charset lacks a character of the "
                f"message's topic or id ({cause})"
            ) from None
        raise


def _row_of(message: Message, writer: texts.TextWriter) -> dict[str, object]:
    # Through a narrow charset, MySQL could store two ids as the same question marks.
    id_, key = writer.unescaped(message.id), raw(message.partition_key)
    values = message.topic, id_, key, headers_as_json(message), message.body
    return dict(zip(_COLUMNS, values, strict=True))
