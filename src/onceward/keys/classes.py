"""From the name in a stored result to its class.

Whoever can write to the store chooses that name. So it is only compared with the classes that the
program has loaded: it is never imported, or looked up as an attribute.
"""

import contextlib
import dis
import inspect
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from onceward.keys import objects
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
        """Return the class of this name, or else the one that it seems to have moved to."""
        if kind := self._annotated_class(name):
            return kind
        moved = _only_with_short_name(name, self._annotated.values())
        if moved and was_annotated:
            return moved
        in_scope = self._in_scope()
        kind = _named(name, in_scope) or _recent.get(name) or self._search(name)
        if not kind and "[" in name:  # pydantic makes Page[Item] only when that is evaluated
            return self.find(name.partition("[")[0])
        return kind or moved or _only_with_short_name(name, in_scope)

    def is_annotated(self, kind: type) -> bool:
        """Whether the return annotation names this class or a base of it, at any depth."""
        return kind in self._annotated.values() or self._annotated_class(full_name(kind)) is kind

    def return_types(self) -> tuple[Any, ...]:
        """Return the members of the return annotation if it is a union, or else it alone."""
        hint = _evaluate(self._annotation, self._module, self._local_classes)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return typing.get_args(hint) if is_union else (hint,)

    def named_by(self, hint: Any) -> set[type]:
        return _classes_in(hint, self._module, self._local_classes)

    def import_package_of(self, name: str) -> None:
        """Run the function's own `import` statements for that package, which a replay skips."""
        function = inspect.unwrap(self._function)
        if not isinstance(function, types.FunctionType):
            return
        steps = [s for s in dis.get_instructions(function) if s.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                package = (self._module if level.argval else step.argval).partition(".")[0]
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

    def _in_scope(self) -> list[type]:
        """Return the classes that the function can name, with those of the nearest scope last."""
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
    def _module(self) -> str:
        return self._function.__module__


def _named(name: str, classes: list[type]) -> type | None:
    """Return the last class of this name, since `slots=True` leaves an earlier one behind."""
    likely = (kind for kind in reversed(classes) if name.endswith(kind.__qualname__))
    return next((kind for kind in likely if full_name(kind) == name), None)


def _only_with_short_name(name: str, classes: Iterable[type]) -> type | None:
    found = {kind for kind in classes if kind.__name__ == name.rpartition(".")[2]}
    return found.pop() if len(found) == 1 else None


def _evaluate(annotation: Any, module: str, names: Mapping[str, Any]) -> Any:
    """Resolve an annotation that is text. A name that exists only for type checkers is Any."""
    scope = dict(names)
    while isinstance(annotation, str | typing.ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        try:
            # The text is the user's source code, as in typing.get_type_hints.
            found = eval(text, getattr(sys.modules.get(module), "__dict__", {}), scope)
        except NameError as error:
            if not error.name or error.name in scope:
                return Any
            scope[error.name] = Any
        except Exception:
            return Any
        else:
            annotation = Any if found == annotation else found
    return annotation


def _classes_in(annotation: Any, module: str, names: Mapping[str, Any]) -> set[type]:
    """Return the classes that an annotation names, their subclasses, and their fields' types."""
    classes: set[type] = set()
    seen: dict[int, object] = {}
    waiting = [(annotation, module)]
    while waiting:
        hint, defined_in = waiting.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        if isinstance(hint, str | typing.ForwardRef):
            waiting.append((_evaluate(hint, defined_in, names), defined_in))
            continue
        if isinstance(hint, type):
            classes.add(hint)
        waiting.extend(_parts(hint, defined_in))
    return classes


def _parts(hint: Any, module: str) -> Iterator[tuple[Any, str]]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if type(hint) is list:
        arguments = tuple(hint)
    if origin is typing.Literal:
        arguments = tuple(map(type, arguments))
    elif origin is typing.Annotated:
        arguments = arguments[:1]
    for part in (origin, *arguments):
        yield part, module
    if not isinstance(hint, type):
        for wrapped in ("__supertype__", "__value__", "__bound__"):  # NewType, alias, TypeVar
            with contextlib.suppress(Exception):
                yield getattr(hint, wrapped), module
    elif hint.__module__.partition(".")[0] not in sys.stdlib_module_names or objects.field_names(
        hint
    ):
        subclasses: list[type] = type.__subclasses__(hint)
        for subclass in subclasses:
            yield subclass, subclass.__module__
        if objects.is_pydantic_model(hint):
            for field in hint.model_fields.values():  # type: ignore[attr-defined]
                yield field.annotation, hint.__module__
        for base in hint.__mro__:
            if not base.__module__.startswith("pydantic."):
                for field in annotations_of(base).values():
                    yield field, base.__module__
