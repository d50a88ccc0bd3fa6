"""Labels such as region=eu, which a node declares and `--where` selects by."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from onceward.errors import InvalidConfig

Labels: TypeAlias = frozenset[tuple[str, str]]
"""Pairs of a key and its value. A selector matches a node if it is a subset of the node's."""

NO_LABELS: Labels = frozenset()
MAX_LABELS = 32
_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,99}")


def of(pairs: Mapping[str, str] | Iterable[tuple[str, str]]) -> Labels:
    """Return these pairs as labels, or raise `InvalidConfig`."""
    labels = frozenset(pairs.items() if isinstance(pairs, Mapping) else pairs)
    if len(labels) > MAX_LABELS:
        raise InvalidConfig(f"there are too many labels: the limit is {MAX_LABELS}")
    seen = set()
    for key, value in labels:
        if not all(isinstance(word, str) and _WORD.fullmatch(word) for word in (key, value)):
            raise InvalidConfig(
                f"{f'{key}={value}'[:100]!r} is no label: write KEY=VALUE, each of 1 to 100 "
                "letters and digits, with . _ : / or - between them"
            )
        if key in seen:
            raise InvalidConfig(f"the label {key} is given two values, and a node has only one")
        seen.add(key)
    return labels


@functools.lru_cache(maxsize=4096)  # most nodes of a fleet have the same few sets
def parse(text: str) -> Labels:
    """Read labels that are written as `region=eu,tier=gold`."""
    pairs = (part.partition("=") for part in text.split(",")) if text else ()
    return of((key.strip(), value.strip()) for key, _, value in pairs)


def text_of(labels: Labels) -> str:
    """Write labels in the one form that `parse` reads back and that equal labels share."""
    return ",".join(f"{key}={value}" for key, value in sorted(labels))


def overlap(one: Labels, other: Labels) -> bool:
    """Return whether some node could match both selectors."""
    both = one | other
    return len(dict(both)) == len(both)
