"""A function's result as bytes, and back to an equal value of the same type, without pickle.

The form is JSON. What JSON lacks is tagged: `{"$": "Decimal", "v": "9.90"}`.
"""

import collections
import contextlib
import enum
import importlib
import logging
import math
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from onceward.keys import credentials, objects, plain_data, sdk_objects, stored
from onceward.keys.classes import Classes
from onceward.keys.identity import Identity
from onceward.keys.scalars import SCALARS, scalar_of
from onceward.runtime import hints

if TYPE_CHECKING:
    from onceward.storage.sql.transactions import CallerTransaction

logger = logging.getLogger("onceward")

MAX_DEPTH = 100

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
_FIELD_TYPE = "__get_pydantic_core_schema__"  # what marks a type such as HttpUrl
_SCALAR_LOADERS = {scalar.tag: scalar.load for scalar in SCALARS.values()}


class Unstorable(Exception):
    """A result cannot be stored or replayed. The message names types, never values."""


class Results:
    """The results of one function. `db` is the transaction of an atomic call."""

    def __init__(self, function: Callable[..., Any], local_classes: Mapping[str, type]) -> None:
        self._classes = Classes(function, local_classes)
        self._reported: set[str] = set()

    def dump(self, identity: Identity, value: object, db: "CallerTransaction | None") -> bytes:
        """Encode the result, or why it cannot be stored. This never raises: the effect is done."""
        encoder = _Encoder(self._classes, db)
        try:
            encoded = encoder.encode(value)
        except Unstorable as error:
            logger.warning("A result of %s cannot be replayed: %s", identity.name, str(error))
            return stored.not_stored(str(error))
        self._report(identity, encoder.left_out, "may hold a secret or cannot be stored")
        return encoded

    def encode(self, value: object) -> bytes:
        """Encode a value that is no result, or raise `Unstorable` if any part would be lost."""
        encoder = _Encoder(self._classes, None)
        encoded = encoder.encode(value)
        if encoder.left_out:
            raise Unstorable(f"{encoder.left_out[0]} may hold a secret or cannot be stored")
        return encoded

    def load(self, identity: Identity, result: bytes, db: "CallerTransaction | None" = None) -> Any:
        try:
            if result.startswith(stored.VALUE):
                tree = msgspec.json.decode(result[1:])
                if b'"$"' not in result:  # nothing is tagged, so this is the value itself
                    return tree
                decoder = _Decoder(self._classes, db)
                value = decoder.value(tree)
                self._report(identity, decoder.left_out, "need a class that is not loaded")
                return value
            if result.startswith(stored.JSON):
                return self._from_plain_json(result[1:])
            reason = stored.reason_in(result)
        except Unstorable as error:
            reason = str(error)
        except Exception as error:
            if db and isinstance(
                error, (_django() if hasattr(db, "alias") else _orm()).DatabaseError
            ):
                raise
            reason = f"it no longer fits its class ({type(error).__name__})"
        raise stored.cannot_replay(identity, reason)

    def may_be_none(self) -> bool:
        return any(t in (None, types.NoneType, Any, object) for t in self._classes.return_types())

    def _report(self, identity: Identity, left_out: list[str], reason: str) -> None:
        """Warn of the attributes that replays lack, once for each."""
        if left_out and (names := sorted(set(left_out) - self._reported)):
            self._reported.update(names)
            message = "Replays of %s lack attributes that %s: %s"
            logger.warning(message, identity.name, reason, ", ".join(names))

    def _from_plain_json(self, text: bytes) -> Any:
        """Decode an operator's JSON as the first annotated type that it fits."""
        for option in self._classes.return_types():
            try:
                if any(map(objects.is_pydantic_model, self._classes.named_by(option))):
                    return _adapter(option).validate_json(text)
                return msgspec.json.decode(text, type=option)
            except (msgspec.DecodeError, ValueError, TypeError, NameError):
                continue
        raise Unstorable(
            "the JSON that an operator gave does not fit the return annotation; "
            f"{hints.command('keys resolve --force')} replaces it"
        )


def needs_db(result: bytes) -> bool:
    """Whether an atomic call may read from its database when it loads this result."""
    return b'"$":"mapped"' in result or b'"$":"django"' in result


class _Encoder:
    """Turns one result into a tree that JSON can hold."""

    __slots__ = ("_alias", "_classes", "_kinds", "_numbered", "_session", "left_out")

    def __init__(self, classes: Classes, db: "CallerTransaction | None") -> None:
        self._classes, self._session = classes, db.session if db else None
        self._alias: str | None = getattr(db, "alias", None)  # of Django's database
        self.left_out: list[str] = []
        self._kinds: dict[type, tuple[str, str]] = {}  # the name and the tag of each
        self._numbered: dict[int, tuple[int, Any]] = {}  # by id, with the object that keeps its id

    def encode(self, value: object) -> bytes:
        try:
            encoded = type(value) in (list, dict) and plain_data.as_exact_json(value)
            if not encoded or b'"$"' in encoded:
                encoded = msgspec.json.encode(self.tree(value, MAX_DEPTH))
        except Unstorable:
            raise
        except Exception as error:
            raise Unstorable(f"encoding it raised {type(error).__name__}") from None
        if len(encoded) > stored.MAX_SIZE:
            raise Unstorable(f"it is over {stored.MAX_SIZE >> 20} MiB")
        return stored.VALUE + encoded

    def tree(self, value: Any, depth: int) -> Any:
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
            raise Unstorable(f"it is nested over {MAX_DEPTH} deep, or contains itself")
        depth -= 1
        if kind is list:
            return [self.tree(item, depth) for item in value]
        if kind is dict and "$" not in value and all(type(k) is str and k.isascii() for k in value):
            return {key: self.tree(item, depth) for key, item in value.items()}
        tag = kind.__name__
        if kind is _SEQUENCES.get(tag) or kind is collections.deque:
            tree = {"$": tag, "v": [self.tree(item, depth) for item in value]}
            return tree | ({"maxlen": value.maxlen} if kind is collections.deque else {})
        if kind is _MAPPINGS.get(tag) or kind is collections.defaultdict:
            pairs = [[self.tree(k, depth), self.tree(v, depth)] for k, v in value.items()]
            tree = {"$": tag, "v": pairs}
            return tree | ({"factory": _factory(value)} if kind is collections.defaultdict else {})
        return self._object(value, depth + 1)

    def _object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is types.SimpleNamespace:
            return {"$": "SimpleNamespace", "v": self.tree(vars(value), depth)}
        if (kind.__module__, kind.__name__) == ("sqlite3", "Row"):
            return {"$": "sqlite3.Row", "names": value.keys(), "v": self.tree(list(value), depth)}
        if kind.__module__.startswith("sqlalchemy.") and (row := _orm().columns_of(value)):
            tag, names, values = row
            return {"$": tag, "names": names, "v": self.tree(values, depth)}
        if kind not in self._kinds:
            self._kinds[kind] = self._classes.name_of(kind), self._tag_of(kind)
        name, tag = self._kinds[kind]
        if tag == "mapped":
            return self._mapped_object(value, name, depth)
        if tag == "django":
            return self._model_instance(value, depth)
        if tag == "list":
            return self.tree(list(value), depth)
        if tag == "stripe":
            content = sdk_objects.state_of_stripe_object(value)
        elif isinstance(value, dict):
            if not (state := self._state_of_dict(value, tag, depth)):
                return self.tree(dict(value.items()), depth)
            content = state
        else:
            content = _content(value)
        return {"$": tag, "class": name, "v": self.tree(content, depth)}

    def _state_of_dict(self, value: Any, tag: str, depth: int) -> dict[str, Any] | None:
        """Return the state of a dict's subclass, or None if it can be stored only as a dict."""
        own = objects.attributes_of(value)
        safe = credentials.safe_attributes(value, own)
        # They are stored two levels down, in the state's "attributes".
        kept = {
            name: part for name, part in safe.items() if self._can_store(part, max(depth - 2, 0))
        }
        state = None if tag == "dict" else sdk_objects.state_of_dict(value, kept)
        lost = own.keys() - (kept if state else ())
        self.left_out += [f"{type(value).__name__}.{name}" for name in lost]
        return state

    def _can_store(self, value: Any, depth: int) -> bool:
        try:
            self.tree(value, depth)
        except Unstorable:
            return False
        return True

    def _tag_of(self, kind: type) -> str:
        """Return the tag that says how the objects of this class are stored."""
        is_annotated = self._classes.is_annotated(kind)
        may_be_built = is_annotated or objects.is_plain_data(kind)
        if sdk_objects.is_stripe_class(kind):
            return "stripe"
        if issubclass(kind, dict):
            return "dict subclass" if may_be_built else "dict"
        if issubclass(kind, list) and kind.__module__.startswith("sqlalchemy."):
            return "list"  # a relationship, or a column that tracks changes
        if hasattr(kind, "get_secret_value"):
            raise Unstorable(f"a {kind.__name__} in it would be stored in the clear")
        if _is_django(kind, "QuerySet") or _is_django(kind, "Manager"):
            raise Unstorable(f"a {kind.__name__} is a query, not its rows: return a list of them")
        if not may_be_built:
            raise _not_annotated(kind)
        if _is_mapped(kind):
            return "mapped"
        if _is_django(kind, "Model"):
            return "django"
        if is_annotated:
            return "object"
        if hasattr(kind, _FIELD_TYPE) and not _needs_no_validator(kind):
            raise _not_annotated(kind)
        return "named tuple" if objects.is_named_tuple(kind) else "unannotated"

    def _mapped_object(self, value: Any, name: str, depth: int) -> Any:
        # Numbered, because relationships lead back to objects that are being written.
        if id(value) in self._numbered:
            return {"$": "mapped", "number": self._numbered[id(value)][0]}
        number, _ = self._numbered[id(value)] = len(self._numbered), value
        key, in_session = _orm().identity_of(value, self._session)
        return {
            "$": "mapped",
            "number": number,
            "class": name,
            "key": self.tree(key, depth),
            "in_session": in_session,
            "v": self.tree(list(_orm().attributes_of(value, self._session).items()), depth + 1),
        }

    def _model_instance(self, value: Any, depth: int) -> Any:
        django, alias = _django(), self._alias
        if id(value) in self._numbered:
            return {"$": "django", "number": self._numbered[id(value)][0]}
        if reason := django.refusal(value, alias):
            raise Unstorable(reason)
        number, _ = self._numbered[id(value)] = len(self._numbered), value
        safe, names = django.attributes_of(value)
        kept = {name: part for name, part in safe.items() if self._can_store(part, depth - 1)}
        kept |= django.key_of(value)
        lost = (name for name in names - kept.keys() if not django.is_deferrable(value, name))
        self.left_out += [f"{type(value).__name__}.{name}" for name in lost]
        relatives = {
            name: relative
            for name, relative in django.relatives_of(value).items()
            if _is_django(type(relative), "Model") and not django.refusal(relative, alias)
        }
        return {
            "$": "django",
            "number": number,
            **django.header_of(value, alias),
            "v": self.tree(kept, depth),
            "relatives": self.tree(relatives, depth),
        }


class _Decoder:
    """Turns one stored tree back into a result. Nothing in the tree can be trusted."""

    __slots__ = ("_alias", "_classes", "_kinds", "_numbered", "_session", "left_out")

    def __init__(self, classes: Classes, db: "CallerTransaction | None") -> None:
        self._classes, self._session = classes, db.session if db else None
        self._alias: str | None = getattr(db, "alias", None)  # of Django's database
        self.left_out: list[str] = []
        self._kinds: dict[str, tuple[type | None, bool]] = {}
        self._numbered: dict[int, Any] = {}

    def value(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self.value(item) for item in tree]
        if type(tree) is not dict:
            return tree
        if "$" not in tree:
            return {key: self.value(item) for key, item in tree.items()}
        tag = tree["$"]
        if tag in _SCALAR_LOADERS:
            return _SCALAR_LOADERS[tag](tree["v"])
        if tag == "mapped":
            return self._mapped_object(tree)
        if tag == "django":
            return self._model_instance(tree)
        content = self.value(tree["v"])
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](content)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(content))
        if tag == "deque":
            return collections.deque(content, tree["maxlen"])
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES[tree["factory"]], content)
        if tag == "SimpleNamespace":
            return types.SimpleNamespace(**content)
        if tag == "sqlite3.Row":
            return _sqlite_row(tree["names"], content)
        if tag in ("Row", "RowMapping"):
            return _orm().rebuild_row(tag, tree["names"], content)
        return self._object(tree, content)

    def _object(self, tree: dict[str, Any], content: Any) -> Any:
        kind, is_annotated = self._class(tree)
        if tree["$"] == "stripe" and "stripe" in sys.modules:
            return sdk_objects.rebuild_stripe_object(tree["class"], kind, content)
        if tree["$"] == "dict subclass":
            if kind:
                return sdk_objects.rebuild_dict(kind, content)
            self.left_out += [f"{tree['class']}.{name}" for name in content["attributes"] or ()]
            return dict(content["items"])
        if tree["$"] == "named tuple":
            return objects.rebuild_named_tuple(kind, tree["class"], content)
        if not kind:
            raise _not_loaded(tree["class"])
        if issubclass(kind, enum.Enum):
            return kind(content) if is_annotated else objects.member_of(kind, content)
        if objects.field_names(kind) is not None:
            return objects.rebuild(kind, content, runs_setters=is_annotated)
        if not (is_annotated or _needs_no_validator(kind)):
            raise _not_annotated(kind)
        return _adapter(kind).validate_json(content)

    def _mapped_object(self, tree: dict[str, Any]) -> Any:
        if "class" not in tree:
            return self._numbered[tree["number"]]
        kind, _ = self._class(tree)
        if not (kind and _is_mapped(kind)):
            raise _not_loaded(tree["class"])
        key, session = self.value(tree["key"]), self._session if tree["in_session"] else None
        # Stored values must not enter the session, where they could overwrite newer ones.
        current = session.get(kind, key) if session else None
        value = self._numbered[tree["number"]] = _orm().blank(kind) if current is None else current
        attributes = dict(self.value(tree["v"]))
        if current is None:
            _orm().fill(value, attributes, has_row=key is not None)
        else:
            _orm().load_attributes(value, list(attributes), session)
        return value

    def _model_instance(self, tree: dict[str, Any]) -> Any:
        if "model" not in tree:
            return self._numbered[tree["number"]]
        if not (kind := "django.db.models" in sys.modules and _django().model_named(tree["model"])):
            raise Unstorable(f"this process has not installed the model {tree['model']!r}")
        if not (objects.is_plain_data(kind) or self._classes.is_annotated(kind)):
            raise _not_annotated(kind)
        value = _django().rebuild(kind, tree, self.value(tree["v"]), self._alias)
        self._numbered[tree["number"]] = value
        _django().attach(value, self.value(tree["relatives"]))
        return value

    def _class(self, tree: dict[str, Any]) -> tuple[type | None, bool]:
        """Return the class that the tree names, if it is loaded, and whether it is annotated."""
        name = tree["class"]
        if name not in self._kinds:
            kind = self._classes.find(name, was_annotated=tree["$"] == "object")
            is_annotated = kind is not None and self._classes.is_annotated(kind)
            if kind and not (is_annotated or objects.is_plain_data(kind)):
                raise _not_annotated(kind)
            self._kinds[name] = kind, is_annotated
        return self._kinds[name]


def _not_annotated(kind: type) -> Unstorable:
    return Unstorable(
        f"{kind.__qualname__} is not plain data, and the return annotation does not name it"
    )


def _not_loaded(name: str) -> Unstorable:
    return Unstorable(f"this process has not loaded the class {name!r}: import its module")


def _content(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return value.value
    if (state := objects.state_of(value)) is not None:
        return state
    if hasattr(kind, _FIELD_TYPE):
        text = _adapter(kind).dump_json(value).decode()
        if _adapter(kind).validate_json(text) == value:
            return text
    raise Unstorable(f"{kind.__qualname__} is not a standard type, a dataclass or a model")


def _needs_no_validator(kind: type) -> bool:
    """Whether it is safe to build. A pydantic field type such as ImportString runs its input."""
    is_url = kind.__module__ == "pydantic.networks" and kind.__name__.endswith(("Url", "Dsn"))
    return is_url or issubclass(kind, enum.Enum) or objects.field_names(kind) is not None


def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def _sqlite_row(names: list[str], values: list[Any]) -> Any:
    """Make a row. It takes its names from a cursor, so select them from an empty database."""
    import sqlite3

    columns = ['NULL AS "{}"'.format(name.replace('"', '""')) for name in names]
    if len(columns) != len(values):  # sqlite3 does not check this
        raise ValueError("a row needs one value for each name")
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        return sqlite3.Row(db.execute(f"SELECT {', '.join(columns)}"), tuple(values))


def _orm() -> Any:
    """Import this late, so that a Redis user loads no SQLAlchemy."""
    return importlib.import_module("onceward.keys.orm")


def _django() -> Any:
    return importlib.import_module("onceward.keys.django_models")


def _is_django(kind: type, base: str) -> bool:
    """Whether this class derives from the one of that name in `django.db.models`."""
    models = sys.modules.get("django.db.models")
    return models is not None and issubclass(kind, getattr(models, base))


def _is_mapped(kind: type) -> bool:
    return "sqlalchemy.orm" in sys.modules and bool(_orm().is_mapped(kind))


def _factory(value: collections.defaultdict[Any, Any]) -> str | None:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return name
    raise Unstorable("a defaultdict in it has a factory that is not a standard type")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return False
    return True
