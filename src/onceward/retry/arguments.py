"""Digests a nested call's arguments and captured values, to tell it from other calls.

Values are compared by their state. A `repr` may leave out what differs, or show an address that
does not matter, so it is used only for a value whose state cannot be read.
"""

import contextlib
import enum
import functools
import hashlib
import marshal
import uuid
from collections import deque
from collections.abc import Callable, Iterable, MappingView
from pathlib import PurePath
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

MAX_VALUES, MAX_DEPTH = 20_000, 50
# A collection of plain data with this many items is hashed in one step, and each so many items
# count as one value.
_BULK_ITEMS = 50

_SCALARS = {type(None), bool, int, float, str, bytes}
_COLLECTIONS = (list, tuple, deque, set, frozenset, dict, MappingProxyType, MappingView)
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C

# These are clients, sessions and the like, which each attempt may open anew. They are listed by
# package, because an application's own class named `Client` may well be the call's data.
_RESOURCES = {
    "httpx httpx2": "BaseClient BaseTransport AsyncBaseTransport",
    "requests": "Session BaseAdapter",
    "aiohttp": "ClientSession",
    "urllib3 http": "PoolManager ConnectionPool HTTPConnection",
    "botocore": "BaseClient",
    "elasticsearch opensearchpy": "BaseClient Client",
    "sqlalchemy": "Session AsyncSession Connection AsyncConnection Engine AsyncEngine "
    "sessionmaker async_sessionmaker scoped_session async_scoped_session",
    "django": "BaseDatabaseWrapper ConnectionProxy",
    "sqlite3 aiosqlite psycopg psycopg2 asyncpg pymysql MySQLdb aiomysql asyncmy": "Connection "
    "AsyncConnection connection Pool PoolConnectionProxy",
    "psycopg_pool": "BasePool",
    "redis": "Redis RedisCluster ConnectionPool",
    "pika aio_pika": "BlockingConnection BlockingChannel Connection Channel",
    "asyncio": "AbstractEventLoop Lock Semaphore",
    "threading _thread": "lock RLock Semaphore Condition",
    "concurrent": "Executor",
    "logging": "Logger",
    "onceward": "Schedule Store",
}


class _Kind(enum.Enum):
    RESOURCE = enum.auto()
    DJANGO_ROW = enum.auto()
    COLLECTION = enum.auto()
    BY_REPR = enum.auto()  # its repr is complete, and its attributes are caches
    NATIVE = enum.auto()  # it has state outside its attributes
    PLAIN = enum.auto()


class _TooLarge(Exception):
    """The values exceed `MAX_VALUES` or `MAX_DEPTH`."""


class _Seen(NamedTuple):
    value: object
    digest: bytes
    length: int


class ValueMemo:
    """Remembers the values that the nested calls of one outer call have used."""

    def __init__(self) -> None:
        # These are kept alive, so that no other object gets an address that a digest relies on.
        self.kept: dict[int, object] = {}
        # This maps a captured object's id and its state after a call to its state before that call.
        self.earlier: dict[tuple[int, bytes], bytes] = {}


class CallFingerprint:
    """The digest of one nested call, which is None if its values are too large to compare."""

    def __init__(
        self,
        known: ValueMemo,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        if args and _is_method(function):
            function, args = MethodType(function, args[0]), args[1:]
        self._known, self._call = known, (function, args, sorted(kwargs.items()))
        start = _Traversal(known, None)
        self.digest = start.digest_of(self._call)
        self._captured = start.captured

    def note_end(self) -> None:
        """Remember how the call changed captured values, such as a log, to ignore that later."""
        if self.digest and self._captured:
            end = _Traversal(self._known, self._captured)
            # A call that takes items out of a collection may be taking its work from there.
            if end.digest_of(self._call) and not end.has_shrunk:
                for value, now, before in end.changes:
                    self._known.kept[id(value)] = value
                    self._known.earlier.setdefault((id(value), now), before)


class _Traversal:
    """One pass over a call's values. The pass at its end is given the values from its `start`."""

    def __init__(self, known: ValueMemo, start: dict[int, _Seen] | None) -> None:
        self._known, self._start = known, start
        self._left = MAX_VALUES
        self._done: dict[tuple[int, bool], tuple[object, object]] = {}
        self.captured: dict[int, _Seen] = {}
        self.changes: list[tuple[object, bytes, bytes]] = []
        self.has_shrunk = False

    def digest_of(self, call: object) -> bytes | None:
        try:
            return _hashed(self._describe(call, False, 0))
        except Exception:  # too large, or changed by another thread meanwhile
            return None

    def _describe(self, value: Any, is_captured: bool, depth: int) -> object:
        kind = type(value)
        if kind in _SCALARS:
            return value
        is_captured = is_captured or kind in (FunctionType, MethodType)
        if (memo_key := (id(value), is_captured)) in self._done:
            return self._done[memo_key][1]
        if depth > MAX_DEPTH:
            raise _TooLarge
        self._done[memo_key] = value, ["cycle", depth]
        parts = self._parts(value)
        self._spend(len(parts))
        described = [self._describe(part, is_captured, depth + 1) for part in parts]
        if issubclass(kind, set | frozenset):
            described.sort(key=ascii)
        digest = _hashed([kind.__module__, kind.__qualname__, described])
        if is_captured and kind not in (tuple, FunctionType, MethodType):
            digest = self._before_calls(value, digest)
        self._done[memo_key] = value, [digest]
        return [digest]

    def _before_calls(self, value: Any, digest: bytes) -> bytes:
        """Return a captured value's digest, ignoring the changes that nested calls made to it."""
        kind: Any = type(value)
        length = len(value) if _kind_of(kind) is _Kind.COLLECTION else 0
        if self._start is None:
            # A state that some call started from is never mapped back, even if a call ends in it.
            digest = self._known.earlier.setdefault((id(value), digest), digest)
            self.captured[id(value)] = _Seen(value, digest, length)
            return digest
        if before := self._start.get(id(value)):
            self.has_shrunk |= length < before.length
            if digest != before.digest:
                self.changes.append((value, digest, before.digest))
            return before.digest
        return self._known.earlier.get((id(value), digest), digest)

    def _parts(self, value: Any) -> list[Any]:
        """Return the values that make up this value's state."""
        kind: Any = type(value)
        if kind is FunctionType:
            self._known.kept[id(value.__code__)] = value.__code__
            cells = value.__closure__ or ()
            return [id(value.__code__), value.__defaults__, value.__kwdefaults__, *cells]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is CellType:
            with contextlib.suppress(ValueError):  # the variable has no value yet
                return [value.cell_contents]
            return []
        match _kind_of(kind):
            case _Kind.RESOURCE:
                return []
            case _Kind.COLLECTION:
                is_own = _package(kind) not in ("builtins", "sqlalchemy")
                return [*self._items(value), *(_attributes(value) if is_own else ())]
            case _Kind.DJANGO_ROW if value._state.adding or value.pk is None:
                return [{**vars(value), "_state": value._state.fields_cache}]
            case _Kind.DJANGO_ROW:
                return [value._state.db, value.pk]
            case _Kind.NATIVE:
                with contextlib.suppress(Exception):  # such as a file or a generator
                    return [value.__reduce_ex__(4), *_attributes(value)]
            case _Kind.PLAIN:
                if state := _sqlalchemy_key(value) or _attributes(value):
                    return state
        self._known.kept[id(value)] = value
        try:
            return [ascii(value)]
        except Exception:
            return [id(value)]

    def _items(self, value: Any) -> Iterable[Any]:
        self._spend(len(value) // _BULK_ITEMS)
        if len(value) >= _BULK_ITEMS and type(value) in (list, tuple, dict):
            with contextlib.suppress(ValueError):  # it holds more than plain data
                # Later versions of the format depend on which equal values are one object.
                return [hashlib.sha256(marshal.dumps(value, 2)).digest()]
        if len(value) > self._left:
            raise _TooLarge
        if isinstance(value, dict | MappingProxyType) or type(value).__name__ == "RowMapping":
            return [part for item in list(value.items()) for part in item]
        return list(value)

    def _spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise _TooLarge


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: type) -> _Kind:
    bases = {(_package(base), base.__name__) for base in kind.__mro__}
    if any(
        package in packages.split() and name in names.split()
        for packages, names in _RESOURCES.items()
        for package, name in bases
    ):
        return _Kind.RESOURCE
    if ("django", "Model") in bases:
        return _Kind.DJANGO_ROW
    results = {("sqlalchemy", "Row"), ("sqlalchemy", "RowMapping"), ("sqlite3", "Row")}
    if issubclass(kind, _COLLECTIONS) or bases & results:
        return _Kind.COLLECTION
    is_named = issubclass(kind, type | ModuleType | enum.Enum | PurePath | uuid.UUID)
    if is_named or _package(kind) in ("sqlalchemy", "itertools"):
        return _Kind.BY_REPR
    is_native = any(base.__flags__ & _IMMUTABLE_TYPE for base in kind.__mro__[:-1])
    return _Kind.NATIVE if is_native else _Kind.PLAIN


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _attributes(value: object) -> list[Any]:
    """Return the names and values in `__dict__` and slots, which `__getstate__` may omit."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    items = sorted({**(own or {}), **(slots or {})}.items())
    return [part for item in items if not item[0].startswith("_sa_") for part in item]


def _sqlalchemy_key(value: object) -> list[Any]:
    """Return the identity of a mapped object that has a row, without loading anything.

    `sqlalchemy.inspect` would run any object's `__getattr__`. If this private attribute is renamed,
    the object is compared by its attributes.
    """
    try:
        key = object.__getattribute__(value, "_sa_instance_state").key
    except AttributeError:
        return []
    return [key] if key else []


def _is_method(function: Callable[..., Any]) -> bool:
    while hasattr(function, "__wrapped__") and not isinstance(function, MethodType):
        function = function.__wrapped__
    return isinstance(function, FunctionType) and function.__code__.co_varnames[:1] == ("self",)


def _hashed(description: Any) -> bytes:
    return hashlib.sha256(marshal.dumps(description, 2)).digest()
