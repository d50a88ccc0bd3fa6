"""An ordered group's takes and ACKs on PostgreSQL, each in one round trip.

They go through libpq's pipeline on the connection that listens, so they need no other thread, and
are planned once. That connection has no pooler in between, so it ends if the server crashes.
"""

import selectors
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, literal_column

from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.leased import SLOTS, Request, Taken
from onceward.messaging.database import POSTGRESQL_SETTINGS
from onceward.messaging.message import BATCH_BYTES, decode
from onceward.messaging.tables import OUTBOX, PENDING, READERS, TOPICS
from onceward.runtime.background import TIMEOUT
from onceward.storage.sql import texts
from onceward.storage.sql.dialects import quoted_name

KEY_HASH = (
    "get_byte(sha256(substr(partition_key, 0, length(partition_key))), 0) "
    "+ get_byte(decode('00', 'hex') || partition_key, length(partition_key))"
)

_FATAL_ERROR, _PIPELINE_SYNC, _BINARY = 7, 10, 1  # libpq's
# A plan is kept while the tables grow, so each statement leaves the planner one way to run it.
_SETTINGS = POSTGRESQL_SETTINGS | {
    "plan_cache_mode": "force_generic_plan",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "default_transaction_isolation": "read committed",
    # A consumer that freezes in the middle of a reply must not keep the topic locked.
    "tcp_user_timeout": "10s",
}
_STATEMENTS = {
    "skip_flush": "SELECT set_config('synchronous_commit', 'off', true)",
    # This is a statement of its own, so that the next ones see what the last holder committed.
    "lock": """
        WITH reader AS (SELECT position, owner, topic FROM {readers} WHERE id = $1 FOR UPDATE)
        SELECT position, owner, (SELECT head FROM {topics} WHERE topic = reader.topic FOR UPDATE)
        FROM reader
    """,
    # If nothing is pending past $3, make the log's next $4 rows pending, as `log.read` gives them.
    # Returns the group's new position, and whether it has reached the log's end.
    "advance": """
        WITH state AS (
            SELECT r.position, t.head, coalesce(t.settled, 0) AS settled
            FROM {readers} r, {topics} t
            WHERE r.id = $1 AND t.topic = $2 AND r.owner = $5 AND (
                SELECT position FROM {pending}
                WHERE reader = $1 AND position > $3::bigint ORDER BY position LIMIT 1
            ) IS NULL
        ), placed AS (
            SELECT position, partition_key FROM {outbox}
            WHERE topic = $2 AND position > (SELECT position FROM state)
            ORDER BY position LIMIT $4::bigint
        ), unplaced AS (
            SELECT ctid AS row_id, tableoid AS table_id, number FROM {outbox}
            WHERE topic = $2 AND position <= 0
                AND (position, number) > (0, (SELECT settled FROM state))
            ORDER BY position, number
            LIMIT (SELECT count(*) FROM state) * ($4 - (SELECT count(*) FROM placed))
        ), just_placed AS (
            UPDATE {outbox} o
            SET position = o.number + (SELECT head + 1 FROM state)
                - (SELECT min(number) FROM unplaced)
            FROM unplaced WHERE o.ctid = row_id AND o.tableoid = table_id
            RETURNING o.position, o.partition_key
        ), new_head AS (
            UPDATE {topics} SET head = (SELECT max(position) FROM just_placed)
            WHERE topic = $2 AND EXISTS (SELECT FROM just_placed)
        ), added AS (
            INSERT INTO {pending} (reader, position, owner, lease_until, slot)
            SELECT $1, position, $6, statement_timestamp() + $7::float8 * interval '1 s', {slot}
            FROM (TABLE placed UNION ALL TABLE just_placed) AS both_kinds
            RETURNING position
        ), reached AS (
            SELECT greatest(last, position, CASE WHEN is_last THEN head END) AS through, is_last
            FROM state, (SELECT max(position) AS last, count(*) < $4 AS is_last FROM added) AS a
        ), moved AS (
            UPDATE {readers} SET position = (SELECT through FROM reached)
            WHERE id = $1 AND position < (SELECT through FROM reached)
        )
        TABLE reached
    """,
    # Look at $4 pending rows past $3, and return up to $6 that may be of the slots marked in $5.
    # The last of the $4 is returned whatever its slot, to tell how far it has looked.
    "read": """
        SELECT position, coalesce(slot, {slot})::int, seen = $4,
            {id}, body, partition_key, {headers}
        FROM (
            SELECT p.*, o.*, sum(length(body)) OVER (
                ORDER BY position ROWS UNBOUNDED PRECEDING
            ) - length(body) AS bytes_before
            FROM (
                SELECT * FROM (
                    SELECT position, slot,
                        row_number() OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) AS seen
                    FROM {pending} WHERE reader = $1 AND position > $3::bigint
                    ORDER BY position LIMIT $4::bigint
                ) AS of_any_slot
                WHERE slot IS NULL OR get_byte($5::bytea, slot) = 1 OR seen = $4
                ORDER BY position LIMIT $6::bigint
            ) AS p LEFT JOIN LATERAL (
                SELECT id, body, partition_key, headers FROM {outbox}
                WHERE topic = $2 AND position = p.position LIMIT 1
            ) AS o ON true
        ) AS sized
        WHERE coalesce(bytes_before, 0) < {batch_bytes} ORDER BY position
    """,
    "remove": """
        DELETE FROM {pending} WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM {pending} WHERE reader = $1 AND position = given)
            FROM unnest($2::bigint[]) AS given
        ))
    """,
}

_Call = tuple[str, Sequence[bytes | str | float]]


class Pipeline:
    """A consumer's statements on one connection. After any error, that connection is unusable.

    With `may_skip_flush`, its commits do not wait for the disk. A crash can then undo them, and
    give their positions to other rows. So its consumer must forget all positions, without
    acknowledging them, when the connection ends.
    """

    def __init__(
        self,
        connection: Connection,
        subscription: Subscription,
        reader: bytes,
        may_skip_flush: bool,
    ) -> None:
        self.connection, self._subscription, self._reader = connection, subscription, reader
        driver: Any = connection.connection.driver_connection
        self._libpq, self._encoding = driver.pgconn, driver.info.encoding
        self._opening: list[_Call] = [("skip_flush", ())] if may_skip_flush else []
        self._is_prepared = False
        self.may_be_undone = False
        """Whether it has returned a position that a crash could give to another row."""

    def take(self, request: Request) -> tuple[Taken | None, int]:
        """Return what `LeasedSource._take` does, and the group's position before that."""
        subscription, after, generation = self._subscription, request.after or 0, request.generation
        span = self._reader, subscription.topic, after, request.span
        # Locking is a write, so a commit that waits for the disk makes all that was read durable.
        *_, locked, advanced, rows = self._exchange(
            *self._opening,
            ("lock", [self._reader]),
            ("advance", [*span, generation or "", subscription.owner, subscription.lease]),
            ("read", [*span, request.byte_for_each_slot(), request.limit]),
        )
        self.may_be_undone = bool(self._opening)
        if not locked.ntuples or locked.get_value(0, 1) != (generation or "").encode():
            return None, 0
        through = position = int.from_bytes(locked.get_value(0, 0))
        is_last = False
        if advanced.ntuples:
            through = int.from_bytes(advanced.get_value(0, 0))
            is_last = advanced.get_value(0, 1) == b"\1"
        entries, deleted_by_hand, size, value = [], [], 0, rows.get_value
        for row in range(count := rows.ntuples):
            at, slot = int.from_bytes(value(row, 0)), int.from_bytes(value(row, 1))
            if (body := value(row, 4)) is None:
                deleted_by_hand.append(at)
                continue
            size += len(body)
            if slot in request.slots:
                fields = value(row, 3), body, value(row, 5), value(row, 6)
                entries.append((at, slot, decode(subscription.topic, *fields)))
            if size >= BATCH_BYTES:
                break
        if count and (count == request.limit or size >= BATCH_BYTES or value(row, 2) == b"\1"):
            through, is_last = at, is_last and at == through
        if deleted_by_hand:
            self.remove(deleted_by_hand, confirm=False)
        return Taken(entries, through, is_last), position

    def remove(self, positions: Sequence[int], *, confirm: bool) -> int:
        """Delete these pending rows, and return how many there were."""
        listed = f"{{{','.join(map(str, positions))}}}"
        opening = () if confirm else self._opening
        return int(self._exchange(*opening, ("remove", [self._reader, listed]))[-1].command_tuples)

    def _exchange(self, *calls: _Call) -> list[Any]:
        """Run the statements in one transaction, and return their results."""
        libpq, encoding = self._libpq, self._encoding
        libpq.enter_pipeline_mode()
        if not self._is_prepared:
            self._prepare()
        for name, values in calls:
            is_binary = [isinstance(value, bytes) for value in values]
            sent = [v if isinstance(v, bytes) else str(v).encode(encoding) for v in values]
            libpq.send_query_prepared(f"onceward_{name}".encode(), sent, is_binary, _BINARY)
        results = self._finish()
        libpq.exit_pipeline_mode()
        return results

    def _prepare(self) -> None:
        names = {
            table.name.removeprefix("onceward_"): quoted_name(self.connection, table)
            for table in (OUTBOX, PENDING, READERS, TOPICS)
        }
        names |= {n: str(texts.as_utf8("postgresql", literal_column(n))) for n in ("id", "headers")}
        names["slot"] = f"coalesce({KEY_HASH}, position) % {SLOTS}"
        settings = (f"set_config('{name}', '{value}', false)" for name, value in _SETTINGS.items())
        self._libpq.send_query_params(f"SELECT {', '.join(settings)}".encode(), None)
        for name, text in _STATEMENTS.items():
            sql = text.format(**names, batch_bytes=BATCH_BYTES)
            self._libpq.send_prepare(f"onceward_{name}".encode(), sql.encode(self._encoding))
        self._finish()
        self._is_prepared = True

    def _finish(self) -> list[Any]:
        """End the transaction, and return its results once it has committed."""
        libpq = self._libpq
        results: list[Any] = []
        libpq.pipeline_sync()
        while libpq.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        while not libpq.status:
            if libpq.is_busy():
                self._wait(selectors.EVENT_READ)
            elif result := libpq.get_result():
                if result.status == _PIPELINE_SYNC:
                    return results
                if result.status == _FATAL_ERROR:
                    raise ConnectionError(result.error_message.decode(errors="replace").strip())
                results.append(result)
        raise ConnectionError("the connection is lost")

    def _wait(self, events: int) -> None:
        with _Selector() as selector:
            selector.register(self._libpq.socket, events)
            if not selector.select(TIMEOUT):
                raise TimeoutError(f"no answer within {TIMEOUT:.0f} s")
        self._libpq.consume_input()


# For one wait on one socket, poll takes one system call where epoll takes four.
_Selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)
