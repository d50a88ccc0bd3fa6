"""Redis Streams as a broker."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import redis

from onceward.errors import ConfigurationError, StoreUnavailable
from onceward.messaging.brokers.base import (
    Broker,
    Guarantee,
    Overtaking,
    Postponed,
    Publisher,
    PublishResult,
    Route,
    Source,
    Subscription,
)
from onceward.messaging.brokers.leased import GroupLease, LeasedSource, Request, Taken
from onceward.messaging.checkpoints import Checkpoint
from onceward.messaging.message import (
    BATCH_BYTES,
    Message,
    decode,
    header_text,
    headers_as_json,
    raw,
)
from onceward.runtime.flow import Flow, run
from onceward.runtime.service import PeriodicUpkeep
from onceward.storage import risks
from onceward.storage.base import Store
from onceward.storage.redis.links import ClientLink
from onceward.storage.redis.replicas import ReplicatedLink
from onceward.storage.redis.scripts import Script, hash_tag, lua
from onceward.storage.redis.store import FAILURES, RedisStore
from onceward.storage.sql.sweep import sweep_interval

_PUBLISH, _GROUP = (Script(lua(__name__, name)) for name in ("publish", "group"))
# What publish.lua answers, beside a mark.
_FORGOTTEN, _UNMARKED = -2, -1
_CHECKPOINT_SECONDS = 1.0
_RELAY_FIELD = re.compile(rb"([0-9a-f]{16}):([0-9]{1,18})")


class Streams(Broker):
    system = "redis"
    keeps_marks = True

    def __init__(self, store: Store) -> None:
        assert isinstance(store, RedisStore)
        if store.needs_loop:
            raise ConfigurationError(
                "a broker is read by a thread of its own, which cannot use an async client: "
                "give it as a URL or a sync client"
            )
        super().__init__(store.label)
        self._store = store
        self.accepted = risks.NONE
        """The risks of losing a message that its publishers accept."""

    def source(self, subscription: Subscription) -> Source:
        # Refusing to read would only leave messages for longer where they can be lost.
        return _Source(self._connect(risks.FORGETTING), subscription)

    def publisher(self) -> Publisher:
        return _Publisher(self, self._connect(self.accepted))

    def describe(self, cause: BaseException | str) -> str:
        return self._store.describe(cause)

    def _connect(self, accepted: risks.Risks) -> "_Connection":
        run(self._store.prepare(accepted))
        self._store.client.ping()
        return _Connection(self._store, accepted)


class _Connection:
    def __init__(self, store: RedisStore, accepted: risks.Risks) -> None:
        self._store, self._plain_link = store, ClientLink(lambda: store.client)
        self._accepted = accepted
        self._has_replicas = False

    def execute(self, *command: Any) -> Any:
        (reply,) = run(self._plain_link.send([command]))
        if isinstance(reply, Exception):
            raise self._store.unavailable(reply)
        return reply

    def evaluate_each(self, script: Script, keys: Sequence[bytes], *arguments: Any) -> list[Any]:
        """Run a script once for each key, in one round trip."""
        return run(script.call(self._plain_link, [(1, key, *arguments) for key in keys]))

    def evaluate(self, script: Script, keys: Sequence[bytes], *arguments: Any) -> Any:
        return self._evaluate(self._plain_link, script, keys, arguments)

    def evaluate_durably(self, script: Script, keys: Sequence[bytes], *arguments: Any) -> Any:
        """Run a script and wait for the replicas. Raise `Postponed` if it certainly did nothing."""
        link = self._store.script_link
        if not self._has_replicas:
            # An empty script goes first, or each try would repeat the work while replicas are away.
            try:
                self._evaluate(link, _PUBLISH, keys[:1], ("", 0, 0))
            except StoreUnavailable as error:
                raise Postponed(str(error)) from None
        self._has_replicas = False
        self.check()
        reply = self._evaluate(link, script, keys, arguments)
        self._has_replicas = True
        return reply

    def check(self) -> None:
        """Raise `UnsafeStore` if the last script met a server that may forget it."""
        run(self._store.prepare(self._accepted))

    def _evaluate(
        self,
        link: ClientLink | ReplicatedLink,
        script: Script,
        keys: Sequence[bytes],
        arguments: Sequence[Any],
    ) -> Any:
        try:
            return run(script.call(link, [(len(keys), *keys, *arguments)]))[0]
        except FAILURES as error:
            failure = self._store.unavailable(error)
            # Redis refuses a script only at its first write.
            is_refusal = isinstance(error, redis.ResponseError)
            raise (Postponed(str(failure)) if is_refusal else failure) from None


class _Publisher(Publisher):
    is_atomic = True

    def __init__(self, broker: Broker, connection: _Connection) -> None:
        self._broker, self._connection = broker, connection

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]:
        return self._add(topic, messages, None)

    def relay(
        self, topic: str, messages: Sequence[Message], route: Route
    ) -> Sequence[PublishResult]:
        return self._add(topic, messages, route)

    def find_marks(self, relay: str, topics: Sequence[str]) -> Mapping[str, int]:
        marks = self._connection.evaluate_each(_PUBLISH, [*map(str.encode, topics)], relay, 0, 0)
        return {t: mark for t, mark in zip(topics, marks, strict=True) if mark != _UNMARKED}

    def _add(
        self, topic: str, messages: Sequence[Message], route: Route | None
    ) -> Sequence[PublishResult]:
        arguments: list[object] = (
            [route.relay, route.marked, route.positions[-1]] if route else ["", 0, 0]
        )
        for at, message in enumerate(messages):
            key = raw(message.partition_key)
            fields = ["id", message.id, "partition_key", key or b"", "body", message.body]
            fields += ["headers", headers] if (headers := headers_as_json(message)) else []
            fields += ["empty_key", "1"] if key == b"" else []
            if route:
                fields += ["relay", f"{route.relay}:{route.positions[at]}"]
                fields += ["resent", "1"] if route.positions[at] <= route.resend_through else []
            arguments += [len(fields), *fields]
        try:
            mark = self._connection.evaluate_durably(_PUBLISH, [topic.encode()], *arguments)
        except Postponed as error:
            return [Postponed(str(self._broker.unavailable(error)))] * len(messages)
        self._connection.check()
        self.has_marked = mark > 0
        lost = Overtaking("Redis has forgotten earlier messages") if mark == _FORGOTTEN else None
        return [lost] * len(messages)


class _Source(LeasedSource):
    def __init__(self, connection: _Connection, subscription: Subscription) -> None:
        super().__init__(subscription)
        self._connection = connection
        # A cluster keeps the lease in its stream's slot.
        stream = subscription.topic.encode()
        names = json.dumps(
            [subscription.topic, subscription.group], ensure_ascii=False, separators=(",", ":")
        )
        self._keys = [stream, b"onceward:group:{%s}:%s" % (hash_tag(stream), names.encode())]
        self._consumer_arguments = (
            subscription.group,
            subscription.owner,
            max(int(subscription.lease * 1000), 1),
            int(subscription.ordered),
        )
        self._newest: bytes | None = None
        # The relay's token and the position in its outbox, for each entry that is held.
        self._relayed: dict[str, tuple[str, int]] = {}
        gap = sweep_interval(subscription.retention)
        self._trimming = PeriodicUpkeep(f"{subscription}, trimming its stream,", gap)
        # For each relay, the last entry that was acknowledged ahead of a pending one.
        self._ahead: dict[str, tuple[str, int]] = {}
        # For each relay, the position that we have finished since the checkpoints were saved.
        self._finished: dict[str, int] = {}
        self._saving = PeriodicUpkeep(f"{subscription}, saving its place,", _CHECKPOINT_SECONDS)
        self._call("join")

    def close(self) -> None:
        with contextlib.suppress(Exception):  # then a resend repeats a little more
            run(self._save_checkpoints())
        super().close()

    def read_group_lease(self) -> GroupLease:
        value, seconds, microseconds = self._call("lease")
        holder, _, members = value.decode().partition(" ")
        return GroupLease(holder or None, members, int(seconds) + int(microseconds) / 1e6)

    def replace_group_lease(self, old: GroupLease, new: GroupLease, seconds: float) -> bool:
        values = (f"{each.holder} {each.members}" if each.holder else "" for each in (old, new))
        return bool(self._call("replace", *values, math.ceil(seconds * 1000)))

    def renew_entries(self, positions: Sequence[str]) -> bool:
        return not positions or bool(self._call("keep", *positions) == len(positions))

    def release_entries(self) -> None:
        self._call("release")

    def _has_entries(self, after: str | None) -> bool:
        return bool(self._call("has_entries", _past(after)))

    def _wait_for_entries(self, request: Request, seconds: float) -> bool:
        if seconds and self._newest:
            # This only waits for an entry. Taking it must be one step with the check of the lease.
            block = ("COUNT", 1, "BLOCK", max(int(seconds * 1000), 1))
            self._connection.execute(
                "XREAD", *block, "STREAMS", self.subscription.topic, self._newest
            )
        return True

    def _take(self, request: Request) -> Taken | None:
        limit, span, after, _, generation = request
        ours = request.byte_for_each_slot()
        reply = self._call("take", limit, BATCH_BYTES, ours, span, _past(after), generation or "")
        if not reply:
            return None
        self._newest, through, entries, their_slots = reply
        taken = {id_.decode(): dict(zip(f[::2], f[1::2], strict=True)) for id_, f in entries}
        if len(self._relayed) > len(self.held):
            self._relayed = {id_: at for id_, at in self._relayed.items() if id_ in self.held}
        self._relayed |= {id_: at for id_, each in taken.items() if (at := _outbox_place(each))}
        if had := self._had_before([id_ for id_, each in taken.items() if b"resent" in each]):
            self._connection.execute("XACK", self.subscription.topic, self.subscription.group, *had)
        found = [
            (id_, slot, self._decode(fields))
            for (id_, fields), slot in zip(taken.items(), their_slots, strict=True)
            if id_ not in had
        ]
        return Taken(found, through.decode() or after, is_last=bool(self._newest))

    def _had_before(self, resent: list[str]) -> set[str]:
        """Return those of the entries that the group may have had before Redis forgot them."""
        checkpoints = self.subscription.checkpoints
        if self.subscription.guarantee is Guarantee.AT_MOST_ONCE:
            return {*resent}
        finished = checkpoints.load() if resent and checkpoints else {}
        places = ((id_, *self._relayed[id_]) for id_ in resent if id_ in self._relayed)
        return {
            id_ for id_, relay, at in places if relay in finished and at <= finished[relay].position
        }

    def _note_finished(self, acknowledged: Sequence[str], oldest_pending: bytes | None) -> None:
        """Move the checkpoints to the last of these entries that no pending one precedes."""
        latest: dict[str, int] = {}
        for id_ in sorted(self._relayed.keys() & acknowledged, key=_sortable):
            relay, position = self._relayed.pop(id_)
            if _precedes(id_, oldest_pending):
                latest[relay] = position
            elif position > self._ahead.get(relay, ("", 0))[1]:
                self._ahead[relay] = id_, position
        self._ahead = {r: at for r, at in self._ahead.items() if at[1] > latest.get(r, 0)}
        if checkpoints := self.subscription.checkpoints:
            checkpoints.note({relay: Checkpoint(position) for relay, position in latest.items()})
            self._finished |= latest

    def _save_checkpoints(self) -> Flow[bool]:
        yield from ()
        if not (checkpoints := self.subscription.checkpoints):
            return False
        latest, self._finished = self._finished, {}
        for relay, (id_, position) in [*self._ahead.items()]:
            exists, oldest_pending = self._call("find", id_)
            if not exists or _precedes(id_, oldest_pending):
                del self._ahead[relay]
                latest |= {relay: position} if exists else {}
        # Other consumers may have finished later entries, and saved that already.
        if latest and (last := _outbox_place({b"relay": self._call("last_finished")})):
            relay, position = last
            latest |= {relay: max(position, latest[relay])} if relay in latest else {}
        checkpoints.save({relay: Checkpoint(position) for relay, position in latest.items()})
        return False

    def _decode(self, fields: dict[bytes, bytes]) -> tuple[Message, str | None]:
        key = b"" if b"empty_key" in fields else fields.get(b"partition_key") or None
        body, fault = fields.get(b"body"), None
        if body is None:
            body = json.dumps({header_text(k): header_text(v) for k, v in fields.items()}).encode()
            fault = "it has no field named body; its fields are kept as the body"
        message, other = decode(
            self.subscription.topic, fields.get(b"id"), body, key, fields.get(b"headers")
        )
        return message, fault or other

    def _acknowledge(self, positions: Sequence[str], *, confirm: bool) -> int:
        if confirm:
            return int(
                self._connection.evaluate_durably(
                    _GROUP, self._keys, "ack", *self._consumer_arguments, *positions
                )[0]
            )
        # A failover that loses these only brings duplicates, which such a group is ready for.
        count, oldest_pending = self._call("ack", *positions)
        if count == len(positions):  # or this may no longer be the stream that they came from
            self._note_finished(positions, oldest_pending)
        return int(count)

    def _do_upkeep(self) -> None:
        run(self._trimming.run(self._trim()))
        run(self._saving.run(self._save_checkpoints()))

    def _trim(self) -> Flow[bool]:
        yield from ()
        return bool(self._call("trim", int(self.subscription.retention * 1000)))

    def _call(self, action: str, *arguments: object) -> Any:
        return self._connection.evaluate(
            _GROUP, self._keys, action, *self._consumer_arguments, *arguments
        )


def _past(id_: str | None) -> str:
    """Return the start of a range of ids."""
    return f"({id_}" if id_ else "-"


def _outbox_place(fields: Mapping[bytes, bytes]) -> tuple[str, int] | None:
    found = _RELAY_FIELD.fullmatch(fields.get(b"relay", b""))
    return (found[1].decode(), int(found[2])) if found else None


def _precedes(id_: str, oldest_pending: bytes | None) -> bool:
    return not oldest_pending or _sortable(id_) < _sortable(oldest_pending.decode())


def _sortable(id_: str) -> tuple[int, ...]:
    return (*map(int, id_.split("-")),)
