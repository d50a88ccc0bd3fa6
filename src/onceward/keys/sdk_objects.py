"""Results that are an SDK's objects: subclasses of dict, and Stripe's objects.

Beside its data, such an object often holds the client's credentials. Those are never stored.
"""

import collections
import contextlib
import json
import sys
from typing import Any

from onceward.keys import objects


def state_of_dict(value: dict[Any, Any], attributes: dict[str, Any]) -> dict[str, Any] | None:
    """Return its items and these attributes, or None if they do not make an equal object."""
    state = {
        "items": list(_base_of(type(value)).items(value)),
        # Some classes give their items as attributes by `self.__dict__ = self`.
        "attributes": None if getattr(value, "__dict__", None) is value else attributes,
    }
    with contextlib.suppress(Exception):
        copy = rebuild_dict(type(value), state)
        if copy == value and [(k, copy[k]) for k in copy] == [(k, value[k]) for k in value]:
            return state
    return None


def rebuild_dict(kind: Any, state: dict[str, Any]) -> Any:
    """Fill an object of this class without calling any of the class's own methods."""
    value, base = dict.__new__(kind), _base_of(kind)
    for key, item in state["items"]:
        base.__setitem__(value, key, item)
    if state["attributes"] is None:
        object.__setattr__(value, "__dict__", value)
    else:
        objects.set_attributes(value, state["attributes"], runs_setters=False)
    return value


def _base_of(kind: type) -> Any:
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


def is_stripe_class(kind: type) -> bool:
    return any(
        base.__name__ == "StripeObject" and base.__module__.startswith("stripe.")
        for base in kind.__mro__
    )


def state_of_stripe_object(value: Any) -> dict[str, Any]:
    """Return what Stripe's API answered. That is the object's text in every version of the SDK."""
    scope = {"stripe_version": value.stripe_version, "stripe_account": value.stripe_account}
    return {"data": json.loads(str(value)), **scope}


def rebuild_stripe_object(name: str, kind: type | None, state: dict[str, Any]) -> Any:
    """Let the SDK read the data as it reads an answer. It imports its classes on demand."""
    return sys.modules["stripe"].convert_to_stripe_object(
        dict(state["data"]),
        stripe_version=state["stripe_version"],
        stripe_account=state["stripe_account"],
        klass_=kind if kind and is_stripe_class(kind) else None,
        **({"api_mode": "V2"} if name.startswith("stripe.v2.") else {}),
    )
