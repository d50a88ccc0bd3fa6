"""A function's result as bytes, and back to an equal value of the same type, without pickle.

The form is JSON. What JSON lacks is tagged: `{"$": "Decimal", "v": "9.90"}`.
"""

import collections
import enum
import logging
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from onceward.keys import annotations, objects, stored
from onceward.keys.identity import Identity
from onceward.keys.naming import full_name
from onceward.keys.scalars import SCALARS, scalar_of

logger = logging.getLogger("onceward")

DEEPEST = 100

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, *SCALARS)},
}
_SCALAR_LOADERS = {scalar.tag: scalar.load for scalar in SCALARS.values()}


class _Unstorable(Exception):
    """Its message names types, never values."""


class Results:
    """The results of one function."""

    def __init__(self, function: Callable[..., Any], local_classes: Mapping[str, type]) -> None:
        self._function = function
        self._local_classes = local_classes
        self._classes: dict[str, type] = {}

    def dump(self, identity: Identity, value: object) -> bytes:
        """This cannot fail: the effect has happened, whatever the value is."""
        try:
            encoded = msgspec.json.encode(self._tree(value, DEEPEST))
            if len(encoded) <= stored.LARGEST:
                return stored.VALUE + encoded
            reason = f"it is over {stored.LARGEST >> 20} MiB"
        except _Unstorable as error:
            reason = str(error)
        except Exception as error:
            reason = f"encoding it raised {type(error).__name__}"
        logger.warning("A result of %s cannot be replayed: %s", identity.name, reason)
        return stored.not_stored(reason)

    def load(self, identity: Identity, result: bytes) -> Any:
        try:
            if result.startswith(stored.VALUE):
                return self._value(msgspec.json.decode(result[1:]))
            if result.startswith(stored.JSON):
                return self._from_plain_json(result[1:])
            reason = stored.reason_in(result)
        except _Unstorable as error:
            reason = str(error)
        except Exception as error:
            reason = f"it no longer fits its class ({type(error).__name__})"
        raise stored.cannot_replay(identity, reason)

    def may_be_none(self) -> bool:
        return any(option in (None, types.NoneType, Any, object) for option in self._options())

    def _options(self) -> tuple[Any, ...]:
        """The members of the return annotation if it is a union, else that annotation alone."""
        hint = annotations.evaluate(self._annotation, self._home, self._local_classes)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return typing.get_args(hint) if is_union else (hint,)

    def _tree(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if (
            value is None
            or kind is bool
            or (kind is str and (value.isascii() or _is_unicode(value)))
            or (kind is int and -(2**63) <= value < 2**63)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if scalar := scalar_of(value):
            return {"$": scalar.tag, "v": scalar.dump(value)}
        if not depth:
            raise _Unstorable(f"it is nested over {DEEPEST} deep, or contains itself")
        depth -= 1
        if kind is list:
            return [self._tree(item, depth) for item in value]
        if kind is dict and "$" not in value and all(type(k) is str and k.isascii() for k in value):
            return {key: self._tree(item, depth) for key, item in value.items()}
        tag = kind.__name__
        if kind is _SEQUENCES.get(tag) or kind is collections.deque:
            tree = {"$": tag, "v": [self._tree(item, depth) for item in value]}
            return tree | ({"maxlen": value.maxlen} if kind is collections.deque else {})
        if kind is _MAPPINGS.get(tag) or kind is collections.defaultdict:
            pairs = [[self._tree(k, depth), self._tree(v, depth)] for k, v in value.items()]
            tree = {"$": tag, "v": pairs}
            return tree | ({"factory": _factory(value)} if kind is collections.defaultdict else {})
        name = full_name(kind)
        if self._class(name) is not kind:
            raise _Unstorable(f"the function's return annotation does not name {kind.__qualname__}")
        return {"$": "object", "class": name, "v": self._tree(_content(value), depth + 1)}

    def _value(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self._value(item) for item in tree]
        if type(tree) is not dict:
            return tree
        if "$" not in tree:
            return {key: self._value(item) for key, item in tree.items()}
        tag = tree["$"]
        if tag in _SCALAR_LOADERS:
            return _SCALAR_LOADERS[tag](tree["v"])
        content = self._value(tree["v"])
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](content)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(content))
        if tag == "deque":
            return collections.deque(content, tree["maxlen"])
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES[tree["factory"]], content)
        kind = self._class(tree["class"]) or self._moved_class(tree["class"])
        if issubclass(kind, enum.Enum):
            return kind(content)
        if objects.field_names(kind) is None:
            return _adapter(kind).validate_json(content)
        return objects.rebuild(kind, content)

    def _class(self, name: str) -> type | None:
        # Looked up late and again: classes may be defined after the function is.
        if name not in self._classes:
            # The method's own class is what `Self` stands for.
            owner = self._function.__qualname__.rpartition(".")[0].rpartition("<locals>.")[2]
            hint = [self._annotation, *([owner] if "Self" in str(self._annotation) else [])]
            classes = annotations.classes_in(hint, self._home, self._local_classes)
            self._classes = {full_name(kind): kind for kind in classes}
        return self._classes.get(name)

    def _moved_class(self, name: str) -> type:
        bare = name.rpartition(".")[2]
        namesakes = [kind for kind in self._classes.values() if kind.__name__ == bare]
        if len(namesakes) != 1:
            raise _Unstorable(f"the function's return annotation no longer names {bare}")
        return namesakes[0]

    @property
    def _annotation(self) -> Any:
        return getattr(self._function, "__annotations__", {}).get("return", Any)

    @property
    def _home(self) -> str:
        return self._function.__module__

    def _from_plain_json(self, text: bytes) -> Any:
        """An operator's JSON becomes the first annotated type that it fits."""
        for option in self._options():
            classes = annotations.classes_in(option, self._home, self._local_classes)
            try:
                if any(map(objects.is_model, classes)):
                    return _adapter(option).validate_json(text)
                return msgspec.json.decode(text, type=option)
            except (msgspec.DecodeError, ValueError, TypeError, NameError):
                continue
        raise _Unstorable(
            "the JSON that an operator gave does not fit the return annotation; "
            "`onceward keys resolve --force` replaces it"
        )


def _content(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return value.value
    if (state := objects.state_of(value)) is not None:
        return state
    if hasattr(kind, "__get_pydantic_core_schema__"):  # a field type such as HttpUrl
        text = _adapter(kind).dump_json(value).decode()
        if _adapter(kind).validate_json(text) == value:
            return text
    raise _Unstorable(f"{kind.__qualname__} is not a standard type, a dataclass or a model")


def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def _factory(value: collections.defaultdict[Any, Any]) -> str | None:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return name
    raise _Unstorable("a defaultdict in it has a factory that is not a standard type")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return False
    return True
