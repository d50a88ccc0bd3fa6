"""Turning what a sender gives into a message's body."""

import json
from typing import Any

import msgspec

from onceward.errors import InvalidMessage


class _Tombstone(bytes):
    def __repr__(self) -> str:
        return "TOMBSTONE"

    def __reduce__(self) -> str:  # a copy is the same object
        return "TOMBSTONE"


TOMBSTONE: bytes = _Tombstone()
"""An empty body that is Kafka's null value, which deletes its key from a compacted topic."""


def encode(body: object) -> bytes:
    """Return bytes as they are and any other value as JSON, or raise `InvalidMessage`."""
    if isinstance(body, bytes | bytearray | memoryview):
        return TOMBSTONE if body is TOMBSTONE else bytes(body)
    try:
        text = _JSON.encode(body)
    except InvalidMessage:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidMessage(f"the body is not bytes, and cannot be JSON: {error}") from None
    return text.encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate


def _as_builtins(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return _dump_model(value)
    return msgspec.to_builtins(value, enc_hook=_dump_model)


# Not msgspec's encoder, which would send NaN as null.
_JSON = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_builtins
)


def _dump_model(model: Any) -> object:
    """Return a pydantic model in the first form from which its class reads the same values."""
    kind = type(model)
    if not hasattr(kind, "model_dump"):
        raise TypeError(f"it has a {kind.__name__}")
    if not hasattr(kind, "model_validate_json"):
        return model.model_dump(mode="json")
    has_aliases = any(field.validation_alias for field in kind.model_fields.values())
    takes_names = any(map(kind.model_config.get, ("validate_by_name", "populate_by_name")))
    # None leaves the choice to the model's own settings.
    namings = (True, False) if has_aliases and not takes_names else (None, True, False)
    changes: list[list[str]] = []
    for by_alias in namings:
        for round_trip in (False, True):
            dumped = model.model_dump(mode="json", by_alias=by_alias, round_trip=round_trip)
            changes.append(_changed_fields(model, dumped))
            if not changes[-1]:
                return dumped
    fewest = min(changes, key=len)
    raise InvalidMessage(
        f"this {kind.__name__} would arrive with another {', '.join(fewest)}, as its "
        "class does not read back what it writes there. A secret, an excluded field and a date in "
        "an untyped field all do that: give the field a plain type, or send a dict"
    )


def _changed_fields(model: Any, dumped: object) -> list[str]:
    try:
        arrived = type(model).model_validate_json(json.dumps(dumped))
    except ValueError as error:  # pydantic's text would quote the values
        places = [each["loc"] for each in getattr(error, "errors", list)()]
        return sorted({str(place[0]) for place in places if place}) or ["value"]
    sent, got = _fields_of(model), _fields_of(arrived)
    return [name for name in sent | got if sent.get(name, ...) != got.get(name, ...)]


def _fields_of(model: Any) -> dict[str, Any]:
    """Return what to compare of a model. Its private attributes are not part of a message."""
    fields = {name: getattr(model, name, ...) for name in type(model).model_fields}
    return {name: _values_of(value) for name, value in (fields | (model.model_extra or {})).items()}


def _values_of(value: Any) -> Any:
    if hasattr(kind := type(value), "model_validate_json"):
        return kind.__pydantic_generic_metadata__["origin"] or kind, _fields_of(value)
    if isinstance(value, dict):
        return {key: _values_of(item) for key, item in value.items()}
    return [*map(_values_of, value)] if isinstance(value, list | tuple) else value
