"""Coordination in Redis: one script for each kind of record."""

import math
from collections.abc import Sequence
from typing import Any

from onceward.coordination.backends import LOCK_KEPT, OVER, Backend, LockCommand, Name, Window
from onceward.coordination.entries import MOVES, EntryState, StockCommand, StockEntry
from onceward.runtime.flow import Flow
from onceward.storage.redis.evaluator import Evaluator
from onceward.storage.redis.scripts import KeyScript, lua
from onceward.storage.redis.store import RedisStore

# This sets `now` to the server's time in microseconds.
_CLOCK = "local time = redis.call('TIME') local now = time[1] * 1000000 + time[2]"
_WORKERS = b"onceward:snowflake"
_STATES = {state.encode(): state for state in EntryState}


def _script(name: str, constants: str = "", companion: bytes = b"") -> KeyScript:
    return KeyScript(f"{_CLOCK} {constants}\n{lua(__package__, name)}", companion)


_MOVES = ",".join(f"['{a} {event}']={{'{b}',{sign}}}" for (a, event), (b, sign) in MOVES.items())
_LOCK = _script("lock", f"local KEPT, OVER = {LOCK_KEPT * 1000:.0f}, {OVER}")
_SEQUENCE = _script("sequence")
_WORKER = _script("worker")
_STOCK = _script("stock", f"local MOVES = {{{_MOVES}}}", b":lapses")


def _micros(seconds: float) -> int:
    return math.ceil(seconds * 1e6)


def _lock_key(name: Name) -> bytes:
    return b"onceward:lock:" + name.id.hex().encode()


def _lock_item(command: LockCommand) -> tuple[bytes, bytes]:
    argument = f"{command.action} {command.owner} {_micros(command.lease)} {command.token}"
    return _lock_key(command.name), argument.encode()


class RedisBackend(Backend):
    store: RedisStore

    def __init__(self, store: RedisStore) -> None:
        self.store = store
        self._lock, self._sequence, self._worker, self._stock = (
            Evaluator(store, script) for script in (_LOCK, _SEQUENCE, _WORKER, _STOCK)
        )

    def lock(self, command: LockCommand) -> Flow[int]:
        return self._run(self._lock, *_lock_item(command))

    def lock_in_background(self, commands: Sequence[LockCommand]) -> Flow[list[int]]:
        items = list(map(_lock_item, commands))
        replies = yield from self.store.evaluate_all(_LOCK, items, in_background=True)
        return list(map(self.store.checked, replies))

    def shard_of_lock(self, name: Name) -> str | None:
        return self.store.node_of(_lock_key(name)) if self.store.cluster else None

    def next_number(self, name: Name) -> Flow[int]:
        return self._run(self._sequence, b"onceward:sequence:" + name.id.hex().encode(), b"")

    def lease_worker(self, worker: int, not_before: int, span: int) -> Flow[Window | None]:
        argument = b"%d %d %d" % (worker, not_before, span)
        reply = yield from self._run(self._worker, _WORKERS, argument)
        return Window(*reply) if reply else None

    def stock(self, name: Name, command: StockCommand) -> Flow[StockEntry]:
        head = f"{command.event} {command.quantity} {_micros(command.lapse)} "
        state, quantity = yield from self._run_stock(name, head.encode() + command.key)
        return StockEntry(_STATES[state], quantity)

    def available(self, name: Name) -> Flow[int]:
        return int((yield from self._run_stock(name, b"count 0 0 "))[1])

    def reservations(self, name: Name) -> Flow[dict[bytes, StockEntry]]:
        found, cursor = {}, None
        while cursor != b"0":
            cursor, fields = yield from self._run_stock(name, b"list 0 0 " + (cursor or b"0"))
            for key, value in zip(fields[::2], fields[1::2], strict=True):
                state, quantity, _ = value.split()
                found[key[1:]] = StockEntry(_STATES[state], int(quantity))
        return found

    def delete_stock(self, name: Name) -> Flow[None]:
        yield from self._run_stock(name, b"delete 0 0 ")

    def _run_stock(self, name: Name, argument: bytes) -> Flow[Any]:
        key = b"onceward:stock:{%s}" % name.id.hex().encode()
        while (reply := self.store.checked((yield self._stock.step(key, argument))))[0] == b"again":
            pass
        return reply

    def _run(self, script: Evaluator, key: bytes, argument: bytes) -> Flow[Any]:
        return self.store.checked((yield script.step(key, argument)))
