"""What tells one call of a retried function from another: its arguments, and what it captured."""

import contextlib
import dis
import functools
import hashlib
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from onceward.retry.schedule import Schedule

_SESSIONS = {"Session", "Connection", "AsyncSession", "AsyncConnection"}


class Descriptions:
    """Describes the nested calls of one outer call, so that equal work gets equal digests."""

    def __init__(self) -> None:
        # Both keep their objects alive, so that no other object gets an address that a repr shows.
        self._arguments: list[object] = []
        self._captured: dict[int, tuple[object, str]] = {}

    def of_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bytes:
        self._arguments.append((args, kwargs))
        values = function, *args, *(kwargs[name] for name in sorted(kwargs))
        parts = [*map(self._of_argument, values)], sorted(kwargs)
        return hashlib.sha256(ascii(parts).encode()).digest()

    def _of_argument(self, value: object) -> object:
        is_function = isinstance(value, FunctionType | MethodType)
        return self._of_captured(value, set()) if is_function else _shown(value)

    def _of_captured(self, value: object, seen: set[object]) -> object:
        if isinstance(value, MethodType):
            return [self._of_captured(each, seen) for each in (value.__func__, value.__self__)]
        if not isinstance(value, FunctionType):
            # As it first was: a list or a cache that the function fills is not its work.
            if id(value) not in self._captured:
                self._captured[id(value)] = value, _shown(value)
            return self._captured[id(value)][1]
        code = value.__code__
        if value in seen:
            return code
        seen.add(value)
        captured = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            if name not in _assigned_by(code):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    captured.append(cell.cell_contents)
        return code, [self._of_captured(each, seen) for each in captured]


@functools.lru_cache(maxsize=1024)
def _assigned_by(code: CodeType) -> set[str]:
    """The `nonlocal` variables that a function sets, such as a count of its attempts."""
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}


def _shown(value: object) -> str:
    if isinstance(value, Schedule):
        return ""  # captured by a retried function, which each attempt may define anew
    for kind in type(value).__mro__:
        if kind.__name__ in _SESSIONS and kind.__module__.startswith("sqlalchemy."):
            return kind.__name__  # each attempt may open its own
    try:
        return ascii(value)
    except Exception:
        return object.__repr__(value)
