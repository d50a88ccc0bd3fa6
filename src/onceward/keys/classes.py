"""From the name in a stored result to its class.

Whoever can write to the store chooses that name. So it is only compared with the classes that the
program has loaded: it is never imported, or looked up as an attribute.
"""

import contextlib
import dis
import inspect
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onceward.keys import annotations
from onceward.keys.closures import read_cell
from onceward.runtime.functions import annotations_of, full_name

# The class that was last stored or found under each name. A search takes milliseconds.
_recent: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Classes:
    """The classes that one function's results may have."""

    def __init__(self, function: Callable[..., Any], local_classes: Mapping[str, type]) -> None:
        self._function = function
        self._local_classes = local_classes
        self._annotated: dict[str, type] = {}

    def name_of(self, kind: type) -> str:
        name = full_name(kind)
        _recent[name] = kind
        return name

    def find(self, name: str, *, was_annotated: bool = False) -> type | None:
        """The class of this name, or else the one that it seems to have moved to."""
        if kind := self._annotated_class(name):
            return kind
        moved = _only_namesake(name, self._annotated.values())
        if moved and was_annotated:
            return moved
        nearby = self._nearby()
        kind = _named(name, nearby) or _recent.get(name) or self._search(name)
        if not kind and "[" in name:  # pydantic makes Page[Item] only when that is evaluated
            return self.find(name.partition("[")[0])
        return kind or moved or _only_namesake(name, nearby)

    def is_annotated(self, kind: type) -> bool:
        """Whether the return annotation names this class or a base of it, at any depth."""
        return kind in self._annotated.values() or self._annotated_class(full_name(kind)) is kind

    def return_types(self) -> tuple[Any, ...]:
        """The members of the return annotation if it is a union, else that annotation alone."""
        hint = annotations.evaluate(self._annotation, self._home, self._local_classes)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return typing.get_args(hint) if is_union else (hint,)

    def named_by(self, hint: Any) -> set[type]:
        return annotations.classes_in(hint, self._home, self._local_classes)

    def import_package_of(self, name: str) -> None:
        """Run the function's own `import` statements for that package, which a replay skips."""
        function = inspect.unwrap(self._function)
        if not isinstance(function, types.FunctionType):
            return
        steps = [s for s in dis.get_instructions(function) if s.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                package = (self._home if level.argval else step.argval).partition(".")[0]
                if name.startswith(f"{package}."):
                    with contextlib.suppress(ImportError):
                        __import__(
                            step.argval, function.__globals__, {}, names.argval, level.argval
                        )

    def _annotated_class(self, name: str) -> type | None:
        # Looked up late and again: classes may be defined after the function is.
        if name not in self._annotated:
            # The method's own class is what `Self` stands for.
            owner = self._function.__qualname__.rpartition(".")[0].rpartition("<locals>.")[2]
            hint = [self._annotation, *([owner] if "Self" in str(self._annotation) else [])]
            self._annotated = {full_name(kind): kind for kind in self.named_by(hint)}
        return self._annotated.get(name)

    def _nearby(self) -> list[type]:
        """The classes that the function can name, with those of the nearest scope last."""
        function = inspect.unwrap(self._function)
        values = [
            *getattr(function, "__globals__", {}).values(),
            *self._local_classes.values(),
            *map(read_cell, getattr(function, "__closure__", None) or ()),
        ]
        return [value for value in values if issubclass(type(value), type)]

    def _search(self, name: str) -> type | None:
        self.import_package_of(name)
        loaded: list[type] = [object]
        seen = set()
        for base in loaded:  # which grows
            subclasses: list[type] = type.__subclasses__(base)
            for kind in subclasses:
                if id(kind) not in seen:
                    seen.add(id(kind))
                    loaded.append(kind)
        if found := _named(name, loaded):
            _recent[name] = found
        return found

    @property
    def _annotation(self) -> Any:
        return annotations_of(self._function).get("return", Any)

    @property
    def _home(self) -> str:
        return self._function.__module__


def _named(name: str, classes: list[type]) -> type | None:
    """The last class of this name. `slots=True` leaves an earlier one behind."""
    likely = (kind for kind in reversed(classes) if name.endswith(kind.__qualname__))
    return next((kind for kind in likely if full_name(kind) == name), None)


def _only_namesake(name: str, classes: Iterable[type]) -> type | None:
    namesakes = {kind for kind in classes if kind.__name__ == name.rpartition(".")[2]}
    return namesakes.pop() if len(namesakes) == 1 else None
