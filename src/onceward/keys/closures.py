"""Tells the closures of one factory apart by their values, since all have one default name."""

import dis
import enum
import functools
import inspect
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Set
from datetime import datetime
from decimal import Decimal
from operator import itemgetter
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from onceward.keys import objects
from onceward.keys.fingerprint import canonical
from onceward.keys.identity import digest
from onceward.keys.scalars import SCALARS
from onceward.runtime.functions import full_name

# A database's password may be changed, and could be guessed from its digest. In an HTTP URL, it
# is often the API key that tells one tenant from another.
_PASSWORD_IN_URL = re.compile(r"\A((?!http)[\w+]{1,40}://[^:/?#@]*):[^/?#\s]*@", re.IGNORECASE)
_HELPERS = (FunctionType, functools.partial)
_NAMED = (type, FunctionType, BuiltinFunctionType)
_CACHED = type(functools.cache(len))
# A captured datetime is most often the time at which the closure was made.
_IMMUTABLE = SCALARS.keys() - {bytearray, datetime}


class Closure:
    """The variables that a function captured, or that its wrappers and its helpers did."""

    def __init__(self, function: Callable[..., Any], caller: FrameType, ignored: Set[str]) -> None:
        """`caller` is the frame that is applying the decorator."""
        inner = inspect.unwrap(function)
        code = getattr(inner, "__code__", None)
        definer = _frame_that_defines(code, caller)
        is_repeated = _is_nested(inner) or bool(definer and _is_in_a_loop(definer))
        # Literal defaults are the same in every closure. Python keeps them as one constant.
        constants = definer.f_code.co_consts if definer else ()
        is_literal = any(constant is inner.__defaults__ for constant in constants)

        self._function, self._inner, self._ignored = function, inner, ignored
        self._bound_defaults = _defaults(inner, positional=not is_literal) if is_repeated else []
        is_only_one = not is_repeated and code and definer and _is_at_decorators(definer, code)
        variables = [] if is_only_one else self._variables()
        self.names = {name for name, _ in variables}
        """The captured names, or none if no other closure of this function can exist."""
        # A flag that is switched later, such as `is_ready`, does not make another closure.
        self._flags = [(name, read_cell(cell)) for name, cell in variables if _is_flag(cell)]

    def digest(self, id_: bytes) -> str:
        """Return a digest of what the variables hold now, salted with the record's id."""
        return digest(id_, self._compared()).hex()

    def compared_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._compared()))

    def _compared(self) -> list[tuple[str, Any]]:
        values = [(name, read_cell(cell)) for name, cell in self._variables() if not _is_flag(cell)]
        forms = (
            (n, _form_of(value)) for n, value in values + self._flags if n not in self._ignored
        )
        return sorted((pair for pair in forms if pair[1] is not None), key=itemgetter(0))

    def _variables(self) -> list[tuple[str, CellType]]:
        """Return each variable and its cell. The cell is empty if the functions assign to it."""
        variables: list[tuple[str, CellType]] = []
        assigned: set[int] = set()
        seen: set[int] = set()
        functions = [self._function]
        for function in functions:  # the list grows as helpers are found
            if id(function) in seen:
                continue
            seen.add(id(function))
            if wrapped := getattr(function, "__wrapped__", None):
                functions.append(wrapped)
            for name, cell, is_assigned in self._captured_by(function):
                variables.append((name, cell))
                if is_assigned:
                    assigned.add(id(cell))
                elif type(read_cell(cell)) in _HELPERS and name not in self._ignored:
                    functions.append(read_cell(cell))
        return [(name, CellType() if id(cell) in assigned else cell) for name, cell in variables]

    def _captured_by(self, function: Any) -> Iterator[tuple[str, CellType, bool]]:
        """Yield each variable's name and cell, and whether the function assigns to it."""
        bound: list[tuple[str, Any]] = []
        if type(function) is functools.partial:
            bound = [("func", function.func), ("args", function.args), *function.keywords.items()]
        elif type(function) is FunctionType and not _is_ours(function):
            code = function.__code__
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                yield name, cell, name in _assigned_by(code)
            if function is self._inner:
                bound = self._bound_defaults
            elif _is_nested(function):
                bound = _defaults(function)
        for name, value in bound:
            yield name, CellType(value), False


def _form_of(value: Any, containers: tuple[int, ...] = ()) -> Any:
    """Return what stands for the value in the digest, or None if it is not compared."""
    kind = type(value)  # isinstance() would make a lazy proxy load its object
    if issubclass(kind, str):
        return canonical(_PASSWORD_IN_URL.sub(r"\1@", value))
    if issubclass(kind, int) and kind is not bool and value.bit_length() < 256:
        return b"%d" % value  # 42 and "42" are one key, so they must be one value too
    if kind in _IMMUTABLE or issubclass(kind, (int, float, Decimal, bytes, uuid.UUID)):
        return canonical(value)
    if issubclass(kind, enum.Enum):
        return canonical(value.name)
    if issubclass(kind, _NAMED):
        # All the lambdas of a scope have one name, so the names that they use count too.
        used = value.__code__.co_names if kind is FunctionType and "<" in value.__name__ else ()
        return "name", full_name(value), sorted(used)
    if id(value) in containers or (parts := _parts(value)) is None:
        return None
    forms = [_form_of(part, (*containers, id(value))) for part in parts]
    # The order of a set differs between processes.
    return sorted(forms, key=repr) if issubclass(kind, frozenset) else forms


def _parts(value: Any) -> Iterable[Any] | None:
    """Return the parts of an immutable value, or None for any other value."""
    kind = type(value)
    if issubclass(kind, (tuple, frozenset)):
        return list(value)
    if kind is _CACHED:
        return [value.__wrapped__]
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is functools.partial:
        return value.func, value.args, *sorted(value.keywords.items())
    if objects.is_frozen(kind):
        return kind, *(getattr(value, name, None) for name in objects.compared_fields(kind))
    return None


def read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_flag(cell: CellType) -> bool:
    return type(read_cell(cell)) is bool


def _defaults(function: Any, *, positional: bool = True) -> list[tuple[str, Any]]:
    if type(function) is not FunctionType:
        return []
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = (positional and function.__defaults__) or ()
    pairs = zip(reversed(names), reversed(values), strict=False)
    return [*pairs, *(function.__kwdefaults__ or {}).items()]


@functools.lru_cache(maxsize=1024)
def _assigned_by(code: CodeType) -> frozenset[str]:
    """Return the `nonlocal` variables that this code, or a function inside it, assigns to."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _assigned_by(constant)
    return frozenset(names.intersection(code.co_freevars))


def _is_ours(function: FunctionType) -> bool:
    """Whether this is one of onceward's wrappers, whose variables may change with a release."""
    return str(function.__globals__.get("__name__")).startswith("onceward.")


def _is_nested(function: Any) -> bool:
    return type(function) is FunctionType and "<locals>" in function.__code__.co_qualname


def _frame_that_defines(code: CodeType | None, frame: FrameType | None) -> FrameType | None:
    """Return the running frame that holds this code's `def` statement, if there is one."""
    while code and frame:
        if any(constant is code for constant in frame.f_code.co_consts):
            return frame
        frame = frame.f_back
    return None


def _is_at_decorators(frame: FrameType, code: CodeType) -> bool:
    """Whether the frame is applying the `@` lines of this code's `def` statement."""
    last_line = max(line or 0 for _, _, line in code.co_lines())
    return code.co_firstlineno <= frame.f_lineno <= last_line


def _is_in_a_loop(frame: FrameType) -> bool:
    return any(start < frame.f_lasti < end for start, end in _loops_in(frame.f_code))


@functools.lru_cache(maxsize=8)
def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    """Return the offsets at which each `for` loop starts and ends."""
    steps = dis.get_instructions(code)
    return [(step.offset, step.argval) for step in steps if step.opname == "FOR_ITER"]
