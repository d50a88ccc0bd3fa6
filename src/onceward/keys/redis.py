"""Keys in Redis: one string for each, changed only by transition.lua."""

from binascii import hexlify
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import msgspec

from onceward.keys.identity import Identity
from onceward.keys.large_results import MAX_INLINE
from onceward.keys.lifecycle import STARTING, TRANSITIONS, State
from onceward.keys.records import LEASE_LAPSED, URGENCY, Command, Record, Records, Search
from onceward.runtime import background
from onceward.runtime.flow import Flow, Step, arun
from onceward.storage.redis import KEY_PREFIX
from onceward.storage.redis.evaluator import Evaluator
from onceward.storage.redis.links import ClientLink
from onceward.storage.redis.scripts import KeyScript, lua
from onceward.storage.redis.store import RedisStore

_FORMAT = 1
# These are not events of the life cycle, so the script only returns the record or its result.
_READ, _RESULT = b'["read","","",0,0,', b'["result","","%s",0,0,'

_STATES = {state.encode(): state for state in State}
_DONE = State.DONE
_encode = msgspec.json.Encoder().encode
_decode_head = msgspec.json.Decoder().decode


def _script() -> KeyScript:
    rows = []
    for event, (sources, target) in TRANSITIONS.items():
        allowed = ",".join(
            f"{state}={{{','.join(f'{one.name}=true' for one in holders)}}}"
            for state, holders in sources.items()
        )
        starting = str(event in STARTING).lower()
        row = f"{{sources={{{allowed}}},target='{target}',starting={starting}}}"
        rows.append(f"if event == '{event}' then return {row} end")
    body = lua("onceward.storage.redis", "expiry") + lua(__package__, "transition")
    # The table is a function, since Redis would build a whole Lua table anew for each call.
    lookup = f"local function transition_of(event) {' '.join(rows)} end"
    return KeyScript(f"local FORMAT, MAX_INLINE = '{_FORMAT}', {MAX_INLINE} {lookup} {body}")


SCRIPT = _script()
_SEARCH = f"local FORMAT, LEASE_LAPSED = '{_FORMAT}', '{LEASE_LAPSED}' {lua(__package__, 'search')}"
_MATCH, _SCAN = KeyScript(_SEARCH), f"{_SEARCH} return scan(unpack(ARGV, 2))"
# Other clients wait for a script, and this many keys take it about 4 ms.
_SCANNED_AT_ONCE = 500


def _key(id_: bytes) -> bytes:
    return KEY_PREFIX + hexlify(id_)


def _argument(command: Command) -> bytes:
    identity = command.identity
    about = (identity.name, identity.key, identity.fingerprint, identity.credentials, command.error)
    head = (command.event, command.token, command.seen, command.lease, command.keep, about)
    return b"\n".join((_encode(head), command.result))


class _TopMatches:
    """The best matches so far, and the filters with which search.lua sends only better ones."""

    def __init__(self, search: Search) -> None:
        self.records: dict[bytes, Record] = {}  # by id, since a scan may meet a key twice
        self._limit, since = search.limit, search.since
        filters = {
            "urgency": {str(state): URGENCY[state] for state in search.states},
            "name": search.name,
            "keys": dict.fromkeys(search.key_texts, True) or None,
            "error": search.error or None,
            "since": since.timestamp() * 1000 if isinstance(since, datetime) else None,
            "within": since.total_seconds() * 1000 if isinstance(since, timedelta) else None,
        }
        self._filters = {name: value for name, value in filters.items() if value is not None}
        self.wanted = _encode(self._filters)

    def add(self, record: Record) -> None:
        self.records[record.identity.id] = record
        if self._limit and len(self.records) >= self._limit * 3 // 2:
            first = sorted(self.records.values(), key=lambda each: each.rank)[: self._limit]
            self.records = {each.identity.id: each for each in first}
            urgency, order = first[-1].rank
            self.wanted = _encode(self._filters | {"worst": (urgency, round(order * 1000))})


class RedisRecords(Records):
    store: RedisStore

    def __init__(self, store: RedisStore) -> None:
        super().__init__(store)
        evaluator = self._evaluator = Evaluator(store, SCRIPT)
        self._now, self._soon = evaluator.now, evaluator.soon

    def shard_of(self, id_: bytes) -> str | None:
        return self.store.node_of(_key(id_))

    def apply(self, command: Command) -> Flow[Record | None]:
        identity = command.identity
        if len(command.result) > MAX_INLINE:
            sending = self._send_alone(identity.id, _argument(command))
            reply = yield from self._upload(command, sending)
        else:
            call = _key(identity.id), _argument(command), command.on_replay
            reply = yield Step(self._now, self._soon, call)
        if type(reply) is bytes:
            return Record(identity, _DONE, result=reply)
        if not reply:
            return None
        return (yield from self._with_result(command, self._record(identity.id, reply)))

    def after_sending(self, claim: Command, callback: Callable[[], None]) -> None:
        self._evaluator.after_sending(_key(claim.identity.id), callback)

    def apply_in_background(self, commands: Sequence[Command]) -> Flow[list[Record | None]]:
        items = [(_key(command.identity.id), _argument(command)) for command in commands]
        replies = yield from self.store.evaluate_all(SCRIPT, items, in_background=True)
        return list(map(self._refusal, commands, replies))

    def apply_blocking(
        self, command: Command, later: Callable[[Command], None]
    ) -> Flow[Record | None]:
        if not self.store.needs_loop:
            return (yield from self.apply(command))
        twin = self.store.on_own_loop(_key(command.identity.id))
        sending = twin.unconfirmed(
            twin.evaluate_all(SCRIPT, [(_key(command.identity.id), _argument(command))])
        )
        job = background.on_own_loop(arun(sending))
        yield from background.until_done(job)  # the call has its own deadline
        return self._refusal(command, job.result()[0])

    def search(self, search: Search, found: Callable[[Record], None]) -> Flow[None]:
        """Have each node filter its own keys in many short scripts, since Redis has no index."""
        store, top = self.store, _TopMatches(search)

        def keep(key: bytes, reply: Any) -> None:
            top.add(self._record(bytes.fromhex(key[len(KEY_PREFIX) :].decode()), reply))

        def ask_for(keys: list[bytes]) -> Flow[None]:
            replies = yield from store.evaluate_all(_MATCH, [(key, top.wanted) for key in keys])
            for key, reply in zip(keys, replies, strict=True):
                if reply:
                    keep(key, reply)

        if (yield from self._is_behind_a_proxy()):
            yield from store.scan(KEY_PREFIX + b"*", ask_for)
        else:
            for node in (yield from store.call(ClientLink.primaries)):
                cursor = None
                while cursor != b"0":
                    operands = (0, top.wanted, cursor or 0, KEY_PREFIX + b"*", _SCANNED_AT_ONCE)
                    cursor, *matches = yield from store.ask(node, "EVAL", _SCAN, *operands)
                    for key, reply in matches:
                        if reply:
                            keep(key, reply)
                    if unread := [key for key, reply in matches if not reply]:
                        yield from ask_for(unread)
        for record in top.records.values():
            found(record)

    def _is_behind_a_proxy(self) -> Flow[bool]:
        """Whether one address stands for several shards, of which a script sees only one."""
        if self.store.cluster:
            return False
        # Such a service refuses a script over two slots, and the store takes note of that.
        yield from self.store.evaluate_all(SCRIPT, [(_key(id_), _READ) for id_ in (b"a", b"b")])
        return self.store.servers.is_sharded

    def _read_inline(self, id_: bytes) -> Flow[Record]:
        # A shared batch would wait for replicas for the sake of its claims, which a read need not.
        return self._record(id_, (yield from self._send_alone(id_, _READ)))

    def _read_result(self, record: Record) -> Flow[bytes | None]:
        reply = yield from self._send_alone(record.identity.id, _RESULT % record.token.encode())
        return reply if type(self.store.checked(reply)) is bytes else None

    def _send_alone(self, id_: bytes, argument: bytes) -> Flow[Any]:
        """Run the script for one key, outside the batches that tasks share."""
        return (yield from self.store.evaluate_all(SCRIPT, [(_key(id_), argument)]))[0]

    def _refusal(self, command: Command, reply: Any) -> Record | None:
        if type(reply) is bytes:
            return Record(command.identity, _DONE, result=reply)
        return self._record(command.identity.id, reply) if reply else None

    def _record(self, id_: bytes, reply: Any) -> Record:
        state, now, stored, is_large = self.store.checked(reply)
        if not stored:
            return Record(Identity(id_, "", "", ""), State.ABSENT)
        head, _, result = stored.partition(b"\n")
        _, _, token, started, updated, lease_until, expires, about = _decode_head(head)
        name, key, fingerprint, credentials, error = about
        record = Record(
            Identity(id_, name, key, fingerprint, credentials),
            _STATES[state],
            token,
            started / 1000,
            updated / 1000,
            lease_until / 1000 or None,
            expires / 1000 or None,
            now / 1000,
            error,
            result,
        )
        if is_large:
            record.mark_large()
        return record
