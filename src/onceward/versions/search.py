"""Create-once and read-change-write on Elasticsearch and OpenSearch, with the user's client."""

import asyncio
import copy
import functools
import inspect
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from onceward.errors import ConfigurationError, InvalidValue, NotFound
from onceward.keys.identity import key_bytes
from onceward.runtime.flow import Flow, Step, run
from onceward.versions.conflicts import (
    ANY,
    Conflict,
    Expected,
    change_step,
    check_expected,
    retry_conflicts,
)

__all__ = ["create_once", "update_document", "version_of"]

# There is no lock to fall back on, so competing writers need many attempts to spread out.
DEFAULT_ATTEMPTS = 50
# How long an answer about the server or an index is trusted: either may be replaced meanwhile.
_RECHECK_AFTER = 60.0
_NO_VECTOR_OPTION = "the server has no option for vectors"
# The embeddings of Elasticsearch's `semantic_text` fields, which come with the vectors.
_EMBEDDINGS = "_inference_fields"


def version_of(hit: Mapping[str, Any]) -> str:
    """Return the version in what the client's `get` or `index` gave, for `expect=` or an ETag."""
    return f"{hit['_primary_term']}.{hit['_seq_no']}"


def create_once(
    client: Any, index: str, id: object, document: Mapping[str, Any], **options: Any
) -> bool:
    """Create the document, or return False if the id is taken. `options` go to the client."""
    return run(Document(client, index, id, options, awaited=False).create(document))


def update_document(
    client: Any,
    index: str,
    id: object,
    change: Callable[[dict[str, Any]], Mapping[str, Any]],
    *,
    expect: Expected = ANY,
    attempts: int = DEFAULT_ATTEMPTS,
    check_mapping: bool = True,
    **options: Any,
) -> str:
    """Set the fields that `change` returns, unless another writer came between: then try again.

    Returns the new version. With `expect`, a document at any other is a `VersionConflict`.
    `check_mapping=False` skips the check for fields that the index keeps out of `_source`.
    """
    document = Document(client, index, id, options, awaited=False)
    return run(document.update(change, expect, attempts, check_mapping))


class Document:
    """One document, which is written under `_seq_no` and `_primary_term`."""

    def __init__(
        self, client: Any, index: str, id_: object, options: dict[str, Any], *, awaited: bool
    ) -> None:
        if not (hasattr(client, "transport") and hasattr(client, "index")):
            raise ConfigurationError(
                f"give an Elasticsearch or OpenSearch client, not {type(client).__name__}"
            )
        self._is_async = inspect.iscoroutinefunction(client.transport.perform_request)
        if self._is_async and not awaited:
            raise ConfigurationError("the client is async: await the twin in onceward.aio")
        self._client, self._options = client, options
        self._address = {"index": index, "id": key_bytes(id_, "the id").decode()}
        # It is kept on the transport, which the client shares with its copies.
        self._known: dict[str, float] = vars(client.transport).setdefault("_onceward_known", {})
        self._what = f"the document of {index}"

    def create(self, document: Mapping[str, Any]) -> Flow[bool]:
        try:
            yield from self._write("create", self._address, body=document)
        except Conflict:
            return False
        return True

    def update(
        self, change: Callable[[Any], Any], expect: Expected, attempts: int, check_mapping: bool
    ) -> Flow[str]:
        return retry_conflicts(
            lambda _: self._attempt(change, expect, check_mapping), attempts, self._what
        )

    def _attempt(
        self, change: Callable[[Any], Any], expect: Expected, check_mapping: bool
    ) -> Flow[str]:
        routing = {name: value for name, value in self._options.items() if name == "routing"}
        try:
            hit = yield from self._get(routing)
        except Exception as error:
            if getattr(error, "status_code", None) != 404:
                raise
            raise NotFound(f"{self._address['index']} has no document with this id") from error
        if "_source" not in hit:
            raise ConfigurationError(f"{hit['_index']} keeps no _source, so it cannot be updated")
        check_expected(expect, version_of(hit), self._what)
        fields = yield change_step(change, copy.deepcopy(hit["_source"]))
        if not isinstance(fields, Mapping):
            raise InvalidValue(f"the function must return a dict, not {type(fields).__name__}")
        if not fields:
            return version_of(hit)
        document = _merged(hit["_source"], fields)
        if check_mapping:
            yield from self._refuse_loss(hit["_index"], document)
        seen = {"if_seq_no": hit["_seq_no"], "if_primary_term": hit["_primary_term"]}
        if "_routing" in hit and not routing:  # an alias may have given it
            seen["routing"] = hit["_routing"]
        address = self._address | {"index": hit["_index"]}  # not an alias, which may have moved
        return version_of((yield from self._write("index", address, body=document, **seen)))

    def _get(self, routing: dict[str, Any]) -> Flow[Any]:
        """Read the document with its vectors, which Elasticsearch 9.2 leaves out by default."""
        if hasattr(self._client, "perform_request") and not self._knows(_NO_VECTOR_OPTION):
            # Not through `get`, which lacks this option in older clients.
            path = "/{}/_doc/{}".format(*(quote(part, safe="") for part in self._address.values()))
            params = routing | {"_source_exclude_vectors": "false"}
            get = functools.partial(self._client.perform_request, "GET", path)
            try:
                return (
                    yield self._step(get, params=params, headers={"accept": "application/json"})
                )
            except Exception as error:
                is_refused = getattr(error, "status_code", None) == 400
                if not (is_refused and "exclude_vectors" in str(error)):
                    raise
                self._learn(_NO_VECTOR_OPTION)  # an older server, which sends them anyway
        return (yield self._step(self._client.get, **self._address, **routing))

    def _refuse_loss(self, index: str, document: Mapping[str, Any]) -> Flow[None]:
        """Raise if the write would drop a field that is kept out of `_source`, such as a vector."""
        if self._knows(is_checked := f"{index} is checked"):
            return
        try:
            answer = yield self._step(self._client.indices.get_mapping, index=index)
        except Exception as error:
            if getattr(error, "status_code", None) != 403:
                raise
            raise ConfigurationError(
                f"this user may not read the mapping of {index}, so an update might drop fields "
                "that it keeps out of _source. Grant view_index_metadata (on OpenSearch, "
                "indices:admin/mappings/get), or give check_mapping=False if it keeps none out"
            ) from error
        mapping = answer[index]["mappings"]
        if not _is_filtered(mapping):
            self._learn(is_checked)
        elif lost := [path for path in _left_out(mapping) if not _is_set(path, document)]:
            raise InvalidValue(
                f"{index} keeps {', '.join(lost)} out of _source, so an update would drop it: "
                "return it from the function too, in every object that holds it. Return None for "
                "it, or for its parent, if there is none or a pipeline fills it"
            )

    def _knows(self, fact: str) -> bool:
        return time.monotonic() < self._known.get(fact, 0)

    def _learn(self, fact: str) -> None:
        self._known[fact] = time.monotonic() + _RECHECK_AFTER

    def _write(self, method: str, address: Mapping[str, str], **arguments: Any) -> Flow[Any]:
        send = getattr(_without_retries(self._client), method)
        try:
            return (yield self._step(send, **address, **arguments, **self._options))
        except Exception as error:
            if getattr(error, "status_code", None) != 409:
                raise
            raise Conflict from error

    def _step(self, method: Callable[..., Any], **arguments: Any) -> Step:
        call = functools.partial(method, **arguments)
        return Step(call, call if self._is_async else functools.partial(asyncio.to_thread, call))


def _without_retries(client: Any) -> Any:
    """Return a copy of the client that never resends a request.

    After a lost reply, a resend would conflict with the write that it repeats. We would take that
    write for another's, and apply the change a second time.
    """
    if hasattr(client, "options"):  # Elasticsearch 8 and later
        return client.options(max_retries=0)
    copied = copy.copy(client)
    copied.transport = copy.copy(client.transport)
    copied.transport.max_retries = 0
    return copied


# What a document's `_source` leaves out, which indexing the document again would drop.


def _is_filtered(mapping: Mapping[str, Any]) -> bool:
    """Whether an index's mapping keeps anything out of `_source`."""
    rules = mapping.get("_source", {})
    return bool(rules.get("includes") or rules.get("excludes"))


def _left_out(mapping: Mapping[str, Any]) -> list[str]:
    """Return the paths of the fields that the index holds, but that no read can return."""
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


def _is_set(path: str, value: object) -> bool:
    """Whether every object on the way to a field has it, or is None.

    An empty list does not count: it may be what a read left of objects that held only this field.
    """
    if not path or value is None:
        return True
    if isinstance(value, list | tuple):
        return bool(value) and all(_is_set(path, each) for each in value)
    if not isinstance(value, Mapping):
        return False
    names = [name for name in value if f"{path}.".startswith(f"{name}.")]  # a name may have dots
    return bool(names) and all(_is_set(path[len(name) + 1 :], value[name]) for name in names)


def _merged(source: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the document to index, without embeddings that the new values may have made stale.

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
