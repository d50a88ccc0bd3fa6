"""Finds the attributes of an SDK's object that may hold a credential, and must not be stored."""

import collections
import enum
import re
import types
from collections.abc import Iterable
from typing import Any

from onceward.keys import objects
from onceward.keys.scalars import SCALARS

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    "(api|app|access|auth|bearer|client|private|refresh|secret|session)?"
    "(key|token|secret|password|passwd|passphrase|pwd|credential|cred|bearer|jwt|cookie"
    "|o?auth|authentication|authorization|session|sessionid|dsn)s?"
)
_LOGIN = re.compile(r"://[^/?#\s]*@|\Abearer \S+\Z", re.IGNORECASE)
_PARAMETER = re.compile(r"(?:\A|[?&;\s])([\w-]+)=")
_MIN_SECRET = 8  # a shorter text occurs in others by chance
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


def safe_attributes(owner: dict[Any, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that hold only data, and no sign of a credential at any depth."""
    contents = {name: _contents(name, value, owner) for name, value in attributes.items()}
    # The items are stored anyway, so an attribute that repeats one gives nothing away.
    public = {item for item in dict.values(owner) if type(item) is str}
    secrets = {
        part
        for parts in contents.values()
        for name, part in parts
        if type(part) is str and len(part) >= _MIN_SECRET and _is_secret_name(name)
    } - public

    def is_safe(name: Any, part: Any, is_private: bool) -> bool:
        if part is owner or (held := _held_by(part)) is None:
            return False
        if part is None or type(part) is bool or (type(part) is str and part in public):
            return True
        if isinstance(part, bytes | bytearray):
            part = part.decode("latin-1")
        if isinstance(part, str):
            return not (part and (is_private or _is_secret_name(name) or _reveals(part, secrets)))
        return not (_is_secret_name(name) and (held or type(part) in SCALARS))

    return {
        name: attributes[name]
        for name, parts in contents.items()
        if all(is_safe(*pair, name.startswith("_")) for pair in parts)
    }


def _is_secret_name(name: Any) -> bool:
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    words = _WORD.findall(text) if isinstance(text, str) else ()
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in words)


def _reveals(text: str, secrets: Iterable[str]) -> bool:
    has_login = _LOGIN.search(text) or any(map(_is_secret_name, _PARAMETER.findall(text)))
    return bool(has_login) or any(secret in text for secret in secrets)


def _contents(name: str, value: Any, owner: object) -> list[tuple[Any, Any]]:
    """Return the value and all that it holds, each with the name that it is held under."""
    found, seen = [(name, value)], {id(owner)}
    for _, part in found:  # the list grows as parts are found
        if id(part) not in seen:
            seen.add(id(part))
            found += _held_by(part) or ()
    return found


def _held_by(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the names and values of the value's parts, or None if it is not data."""
    kind = type(value)  # isinstance() would make a lazy proxy load its object
    if issubclass(kind, dict):
        keys = [(None, key) for key in dict.keys(value)]
        return [*keys, *dict.items(value), *objects.attributes_of(value).items()]
    if kind is types.SimpleNamespace:
        return list(vars(value).items())
    if (state := objects.state_of(value)) is not None:
        return list(state.items())
    if kind in _COLLECTIONS:
        name = value[0] if kind is tuple and len(value) == 2 else None  # a header is such a pair
        return [(name, item) for item in value]
    if issubclass(kind, enum.Enum):
        return [(None, value.value)]
    return [] if value is None or kind is bool or kind in SCALARS else None
