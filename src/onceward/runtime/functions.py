"""Reading and checking the functions that users give us."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from onceward.errors import ConfigurationError

if sys.version_info >= (3, 14):
    # Here, reading annotations evaluates them. That fails on a name that is defined later, or
    # only for type checkers, unless they are read as text.
    from annotationlib import Format, get_annotations

    signature_of = functools.partial(inspect.signature, annotation_format=Format.STRING)

    def annotations_of(owner: Any) -> dict[str, Any]:
        try:
            return get_annotations(owner)
        except Exception:
            return get_annotations(owner, format=Format.STRING)

else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations


def refuse_unwrappable(function: object) -> None:
    if isinstance(function, classmethod | staticmethod):
        raise ConfigurationError(f"put @{type(function).__name__} above onceward's decorator")
    if not (callable(function) and hasattr(function, "__qualname__")):
        raise ConfigurationError(f"only a function can be guarded, not {type(function).__name__}")
    if is_generator(function):
        raise ConfigurationError(
            f"{function.__qualname__} is a generator, whose effects come after it returns: "
            "return a list instead"
        )


def is_generator(function: Callable[..., Any]) -> bool:
    inner = inspect.unwrap(function)
    return inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)


def refuse_coroutine(function: Callable[..., Any], result: object) -> None:
    """Its work has not begun, and would run outside the decorator."""
    if inspect.iscoroutine(result):
        result.close()
        name = getattr(function, "__qualname__", "the handler")
        raise ConfigurationError(
            f"{name} returned a coroutine that nothing awaits: add "
            "the missing await, or put the decorator directly on the async def"
        )
