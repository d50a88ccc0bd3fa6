"""The classes that a return annotation names."""

import contextlib
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from onceward.keys import objects
from onceward.runtime.functions import annotations_of


def evaluate(annotation: Any, module: str, names: Mapping[str, Any]) -> Any:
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


def classes_in(annotation: Any, module: str, names: Mapping[str, Any]) -> set[type]:
    classes: set[type] = set()
    seen: dict[int, object] = {}
    waiting = [(annotation, module)]
    while waiting:
        hint, home = waiting.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        if isinstance(hint, str | typing.ForwardRef):
            waiting.append((evaluate(hint, home, names), home))
            continue
        if isinstance(hint, type):
            classes.add(hint)
        waiting.extend(_parts(hint, home))
    return classes


def _parts(hint: Any, home: str) -> Iterator[tuple[Any, str]]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if type(hint) is list:
        arguments = tuple(hint)
    if origin is typing.Literal:
        arguments = tuple(map(type, arguments))
    elif origin is typing.Annotated:
        arguments = arguments[:1]
    for part in (origin, *arguments):
        yield part, home
    if not isinstance(hint, type):
        for wrapped in ("__supertype__", "__value__", "__bound__"):  # NewType, alias, TypeVar
            with contextlib.suppress(Exception):
                yield getattr(hint, wrapped), home
    elif hint.__module__.partition(".")[0] not in sys.stdlib_module_names or objects.field_names(
        hint
    ):
        subclasses: list[type] = type.__subclasses__(hint)
        for subclass in subclasses:
            yield subclass, subclass.__module__
        if objects.is_model(hint):
            for field in hint.model_fields.values():  # type: ignore[attr-defined]
                yield field.annotation, hint.__module__
        for base in hint.__mro__:
            if not base.__module__.startswith("pydantic."):
                for field in annotations_of(base).values():
                    yield field, base.__module__
