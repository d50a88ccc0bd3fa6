"""Results that are instances of Django's models. Import this only once one turns up.

A field that is left out of a stored instance is deferred, so the ORM reads it when it is used.
"""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from django import db
from django.apps import apps
from django.db.models.fields.files import FieldFile

from onceward.keys import credentials
from onceward.storage.sql import internals

DatabaseError = db.Error
_TOKEN_TYPES = (str, bytes, uuid.UUID)


def model_named(label: str) -> Any:
    """Return the installed model that has this label, or None. This imports nothing."""
    with contextlib.suppress(LookupError):
        return apps.get_model(label)
    return None


def refusal(instance: Any, alias: str | None) -> str | None:
    """Return why this instance cannot be stored, if so. `alias` is that of an atomic call."""
    meta = instance._meta
    if model_named(meta.label) is not type(instance):
        return f"{meta.label} is not the model of an installed app"
    keys = {name: key for name, key in key_of(instance).items() if isinstance(key, _TOKEN_TYPES)}
    # In an atomic call, the key is stored in the database that has it already.
    if credentials.safe_attributes({}, keys) != keys and not _is_on(instance, alias):
        return f"the primary key of {meta.label} may be a secret, and would be stored in the clear"
    return None


def key_of(instance: Any) -> dict[str, Any]:
    """Return the values of its primary key, with those of its parents."""
    own = _key_fields(instance)
    names = (f.attname for f in instance._meta.concrete_fields if f.primary_key or f in own)
    return {name: vars(instance)[name] for name in names if name in vars(instance)}


def attributes_of(instance: Any) -> tuple[dict[str, Any], set[str]]:
    """Return the loaded fields and annotations that hold no sign of a secret, and all names."""
    kind, fields = type(instance), {f.attname: f for f in instance._meta.concrete_fields}
    loaded = {
        name: _plain(value)
        for name, value in vars(instance).items()
        if name in fields or _is_annotation(kind, name)
    }
    safe = credentials.safe_attributes({}, loaded)
    kept = {name: value for name, value in safe.items() if not _may_decrypt(fields.get(name))}
    return kept, set(loaded)


def is_deferrable(instance: Any, name: str) -> bool:
    """Whether a replay that lacks this attribute can read it from the database."""
    return _has_row(instance) and not _is_annotation(type(instance), name)


def relatives_of(instance: Any) -> dict[str, Any]:
    """Return the instances that its foreign keys and one-to-one relations have loaded."""
    return {each.name: internals.cached_relative(instance, each) for each in _relations(instance)}


def header_of(instance: Any, alias: str | None) -> dict[str, Any]:
    """Return what `rebuild` needs beside the values."""
    return {
        "model": instance._meta.label,
        "db": instance._state.db,
        "adding": instance._state.adding,
        "in_transaction": _is_on(instance, alias),
    }


def rebuild(model: Any, header: dict[str, Any], values: dict[str, Any], alias: str | None) -> Any:
    """Return the row as it is now if it is on `alias`, or else an instance with these values."""
    instance = None
    if header["in_transaction"] and alias:
        key = {field.attname: values[field.attname] for field in _key_fields(model)}
        instance = next(iter(model._base_manager.using(alias).filter(**key).order_by()), None)
    if instance is None:
        names = [f.attname for f in model._meta.concrete_fields if f.attname in values]
        instance = model.from_db(header["db"], names, [values[name] for name in names])
        instance._state.adding = bool(header["adding"])
    for name, value in values.items():
        if _is_annotation(model, name):
            vars(instance).setdefault(name, value)
    return instance


def attach(instance: Any, relatives: dict[str, Any]) -> None:
    """Give it the relatives that it still has, as an async caller cannot load them lazily."""
    for relation in _relations(instance):
        if not isinstance(relative := relatives.get(relation.name), relation.related_model):
            continue
        field = relation if relation.concrete else relation.field
        source, target = (instance, relative) if relation.concrete else (relative, instance)
        if vars(source).get(field.attname) == vars(target).get(field.target_field.attname):
            internals.cache_relative(instance, relation, relative)


def _has_row(instance: Any) -> bool:
    return not instance._state.adding and instance.pk is not None


def _is_on(instance: Any, alias: str | None) -> bool:
    return _has_row(instance) and alias is not None and instance._state.db == alias


def _key_fields(model: Any) -> Any:
    return getattr(model._meta, "pk_fields", [model._meta.pk])  # new in Django 5.2


def _relations(instance: Any) -> Iterator[Any]:
    for field in instance._meta.get_fields():
        if field.one_to_one or (field.many_to_one and field.concrete):
            yield field


def _is_annotation(model: type, name: str) -> bool:
    """Whether this is a name that `annotate`, or the user's code, may give an instance."""
    return not (name.startswith("_") or hasattr(model, name))


def _may_decrypt(field: object) -> bool:
    """Whether a custom field converts what it reads, so that its value may be a secret."""
    convert = getattr(field, "from_db_value", None)
    return convert is not None and not convert.__module__.startswith("django.")


def _plain(value: Any) -> Any:
    if issubclass(type(value), FieldFile):
        return value.name
    return bytes(value) if type(value) is memoryview else value
