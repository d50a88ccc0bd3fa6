"""Taking users' data classes apart, and putting them together without running their code.

A constructor would run validators and `__post_init__` again, and could change the value.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import sys
import types
from typing import Any

import msgspec

_DECLARED = "__dataclass_fields__"


def is_pydantic_model(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(kind, pydantic.BaseModel)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_plain_data(kind: type) -> bool:
    """Whether an object of this class can be built, held and dropped without running its code."""
    # msgspec has no way to make a struct without calling its __post_init__.
    hooks = ["__del__", "__call__", *["__post_init__"] * issubclass(kind, msgspec.Struct)]
    return not any(hook in vars(base) for base in kind.__mro__ for hook in hooks)


def is_frozen(kind: Any) -> bool:
    """Whether this is a data class whose fields cannot be assigned to."""
    if is_pydantic_model(kind):
        return bool(kind.model_config.get("frozen"))
    if hasattr(kind, "__attrs_attrs__"):
        return bool(kind.__setattr__.__name__ == "_frozen_setattrs")
    options = getattr(kind, "__dataclass_params__", getattr(kind, "__struct_config__", None))
    return bool(options and options.frozen)


def compared_fields(kind: Any) -> list[str]:
    """Return the fields that `==` looks at."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.compare]
    return [a.name for a in getattr(kind, "__attrs_attrs__", ()) if a.eq] or field_names(kind) or []


def member_of(kind: type[enum.Enum], value: Any) -> enum.Enum:
    """Return the member that has this value, found without the enum's own `_missing_`."""
    for member in kind.__members__.values():
        if member.value == value:
            return member
    if issubclass(kind, enum.Flag):
        return enum.Flag._missing_.__func__(kind, value)  # type: ignore[attr-defined, no-any-return]
    raise LookupError("no such member")


def field_names(kind: Any) -> list[str] | None:
    """Return the names of the fields, or None for a class that declares none."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if is_pydantic_model(kind):
        return list(kind.model_fields)
    if is_named_tuple(kind):
        return list(kind._fields)
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    if attributes := getattr(kind, "__attrs_attrs__", None):
        return [attribute.name for attribute in attributes]
    return None


def fields_of(value: Any) -> dict[str, Any] | None:
    names = field_names(type(value))
    if names is None:
        return None
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    if dataclasses.is_dataclass(value) and len(vars(type(value)).get(_DECLARED, ())) != len(names):
        return fields | _attributes(value)  # a plain subclass or an InitVar may have added some
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def state_of(value: Any) -> dict[str, Any] | None:
    """Return the fields, and whatever else an equal object needs."""
    state = fields_of(value)
    if state is None:
        return None
    if is_pydantic_model(type(value)):
        unset = sorted(state.keys() - value.model_fields_set)
        hidden = {"__unset__": unset, "__private__": value.__pydantic_private__}
        return state | {name: part for name, part in hidden.items() if part}
    return state | _attributes(value)


def _attributes(value: Any) -> dict[str, Any]:
    return {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what a dict holds beside its items, in its `__dict__` and in its slots."""
    kind: type = type(value)
    attributes: dict[str, Any] = {}
    for name, is_slot in _data_descriptors(kind).items():
        with contextlib.suppress(AttributeError):  # a slot may be empty
            attributes |= {name: object.__getattribute__(value, name)} if is_slot else {}
    has_own = kind.__dictoffset__ and vars(value) is not value
    return attributes | (_attributes(value) if has_own else {})


def rebuild(kind: Any, state: dict[str, Any], *, runs_setters: bool) -> Any:
    """Make an object from its state. Fields that the class has gained get their defaults."""
    if is_pydantic_model(kind):
        return _rebuild_pydantic_model(kind, state)
    if is_named_tuple(kind):
        fields = kind._field_defaults | state
        return tuple.__new__(kind, [fields[name] for name in kind._fields])
    if issubclass(kind, msgspec.Struct):
        fields = {name: state[name] for name in kind.__struct_fields__ if name in state}
        value = kind(**fields)
        for name, part in fields.items():
            msgspec.structs.force_setattr(value, name, part)
        return value
    value = object.__new__(kind)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in state or not field.init:
            continue
        if field.default_factory is not dataclasses.MISSING:
            state[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            state[field.name] = field.default
        else:
            raise KeyError(field.name)
    if missing := [
        a.name for a in getattr(kind, "__attrs_attrs__", ()) if a.init and a.name not in state
    ]:
        raise KeyError(missing[0])
    set_attributes(value, state, runs_setters=runs_setters)
    return value


def set_attributes(value: Any, state: dict[str, Any], *, runs_setters: bool) -> None:
    kind: type = type(value)
    descriptors = _data_descriptors(kind)
    for name, part in state.items():
        if name in descriptors and (runs_setters or descriptors[name]):
            object.__setattr__(value, name, part)
        elif kind.__dictoffset__:
            object.__getattribute__(value, "__dict__")[name] = part


@functools.lru_cache(maxsize=256)
def _data_descriptors(kind: type) -> dict[str, bool]:
    """Return the attributes that have a setter, and whether each is only a slot."""
    attributes = collections.ChainMap(*(dict(vars(base)) for base in kind.__mro__))
    return {
        name: isinstance(attribute, types.MemberDescriptorType)
        for name, attribute in attributes.items()
        if hasattr(type(attribute), "__set__")
    }


def rebuild_named_tuple(kind: Any, name: str, state: dict[str, Any]) -> Any:
    """Make a named tuple, of a new class if `kind` has other fields.

    Drivers make a class for each query, and give them all one name.
    """
    fields = set(kind._fields) if kind and is_named_tuple(kind) else set()
    if not (fields and state.keys() <= fields <= state.keys() | kind._field_defaults.keys()):
        kind = _named_tuple(name.rpartition(".")[2], tuple(state))
    return rebuild(kind, state, runs_setters=False)


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)  # which takes only identifiers


def _rebuild_pydantic_model(kind: Any, state: dict[str, Any]) -> Any:
    from pydantic_core import PydanticUndefined as undefined

    unset, private = state.pop("__unset__", ()), state.pop("__private__", None)
    given = state.keys() - unset
    fields: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        if name in state or field.is_required():
            fields[name] = state.pop(name)
        else:
            fields[name] = field.get_default(call_default_factory=True)
    if kind.__private_attributes__:
        private = private or {}
        for name, attribute in kind.__private_attributes__.items():
            if name not in private and (
                attribute.default_factory or attribute.default is not undefined
            ):
                private[name] = (
                    attribute.default_factory() if attribute.default_factory else attribute.default
                )
    value = object.__new__(kind)
    parts = {
        "__dict__": fields,
        "__pydantic_fields_set__": given,
        "__pydantic_extra__": state if kind.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private,
    }
    for name, part in parts.items():
        object.__setattr__(value, name, part)
    return value
