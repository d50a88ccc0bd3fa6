"""What a document's `_source` leaves out, which indexing the document again would drop. No I/O."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# The embeddings of Elasticsearch's `semantic_text` fields, which come with the vectors.
_EMBEDDINGS = "_inference_fields"


def is_filtered(mapping: Mapping[str, Any]) -> bool:
    """Whether an index's mapping keeps anything out of `_source`."""
    rules = mapping.get("_source", {})
    return bool(rules.get("includes") or rules.get("excludes"))


def left_out(mapping: Mapping[str, Any]) -> list[str]:
    """The paths of the fields that the index holds, but that no read can return."""
    rules = mapping["_source"]
    includes, excludes = rules.get("includes") or ["*"], rules.get("excludes", [])
    fields = dict(_fields(mapping, ""))
    # The server fills these again from other fields.
    copies = {path for field in fields.values() for path in field.get("copy_to", [])}
    return [
        path
        for path, field in fields.items()
        if (_matches(path, excludes) or not _matches(path, includes))
        and path not in copies
        and field.get("type") != "alias"
    ]


def is_set(path: str, value: object) -> bool:
    """Whether every object on the way to a field has it, or is None.

    An empty list does not count: it may be what a read left of objects that held only this field.
    """
    if not path or value is None:
        return True
    if isinstance(value, list | tuple):
        return bool(value) and all(is_set(path, each) for each in value)
    if not isinstance(value, Mapping):
        return False
    names = [name for name in value if f"{path}.".startswith(f"{name}.")]  # a name may have dots
    return bool(names) and all(is_set(path[len(name) + 1 :], value[name]) for name in names)


def merged(source: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The document to index, without embeddings that the new values may have made stale.

    Any text may be copied to a `semantic_text` field. The server embeds it anew if it is sent none.
    """
    document = {**source, **fields}
    if _EMBEDDINGS in source and any(
        isinstance(value, str | list | Mapping)
        for name in fields
        for value in (source.get(name), fields[name])
    ):
        del document[_EMBEDDINGS]
    return document


def _fields(parent: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, field in parent.get("properties", {}).items():
        if "properties" in field:
            yield from _fields(field, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern that matches an object also matches the fields in it."""
    return any(
        re.fullmatch(re.escape(pattern).replace(r"\*", ".*") + r"(\..*)?", path)
        for pattern in patterns
    )
