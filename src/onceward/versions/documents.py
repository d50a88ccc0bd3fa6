"""One document of a search engine, written under `_seq_no` and `_primary_term`."""

import asyncio
import copy
import functools
import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from onceward.errors import ConfigurationError, InvalidValue, NotFound
from onceward.keys.identity import key_bytes
from onceward.runtime.flow import Flow, Step
from onceward.versions import sources
from onceward.versions.changes import Conflict, Expected, calling, check_expected, contending

# There is no lock to fall back on, so the pauses must thin a crowd out.
DEFAULT_ATTEMPTS = 50
# How long an answer about the server or an index is trusted: either may be replaced meanwhile.
RECHECK_AFTER = 60.0
_NO_VECTOR_OPTION = "the server has no option for vectors"


def version_of(hit: Mapping[str, Any]) -> str:
    """The version in what the client's `get` or `index` returned, for `expect=` or an ETag."""
    return f"{hit['_primary_term']}.{hit['_seq_no']}"


class Document:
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
        self._place = {"index": index, "id": key_bytes(id_, "the id").decode()}
        # On the transport, which the client shares with its copies.
        self._known: dict[str, float] = vars(client.transport).setdefault("_onceward_known", {})
        self._what = f"the document of {index}"

    def create(self, document: Mapping[str, Any]) -> Flow[bool]:
        try:
            yield from self._write("create", self._place, body=document)
        except Conflict:
            return False
        return True

    def update(
        self, change: Callable[[Any], Any], expect: Expected, attempts: int, check_mapping: bool
    ) -> Flow[str]:
        return contending(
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
            raise NotFound(f"{self._place['index']} has no document with this id") from error
        if "_source" not in hit:
            raise ConfigurationError(f"{hit['_index']} keeps no _source, so it cannot be updated")
        check_expected(expect, version_of(hit), self._what)
        fields = yield calling(change, copy.deepcopy(hit["_source"]))
        if not isinstance(fields, Mapping):
            raise InvalidValue(f"the function must return a dict, not {type(fields).__name__}")
        if not fields:
            return version_of(hit)
        document = sources.merged(hit["_source"], fields)
        if check_mapping:
            yield from self._refuse_loss(hit["_index"], document)
        seen = {"if_seq_no": hit["_seq_no"], "if_primary_term": hit["_primary_term"]}
        if "_routing" in hit and not routing:  # an alias may have given it
            seen["routing"] = hit["_routing"]
        place = self._place | {"index": hit["_index"]}  # not an alias, which may have moved
        return version_of((yield from self._write("index", place, body=document, **seen)))

    def _get(self, routing: dict[str, Any]) -> Flow[Any]:
        """From 9.2, Elasticsearch leaves out vectors unless asked, which a write would drop."""
        if hasattr(self._client, "perform_request") and not self._knows(_NO_VECTOR_OPTION):
            # Not through `get`, which lacks this option in older clients.
            path = "/{}/_doc/{}".format(*(quote(part, safe="") for part in self._place.values()))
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
        return (yield self._step(self._client.get, **self._place, **routing))

    def _refuse_loss(self, index: str, document: Mapping[str, Any]) -> Flow[None]:
        """Vectors are often kept out of `_source` to save space, and then cannot be read back."""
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
        if not sources.is_filtered(mapping):
            self._learn(is_checked)
        elif lost := [
            path for path in sources.left_out(mapping) if not sources.is_set(path, document)
        ]:
            raise InvalidValue(
                f"{index} keeps {', '.join(lost)} out of _source, so an update would drop it: "
                "return it from the function too, in every object that holds it. Return None for "
                "it, or for its parent, if there is none or a pipeline fills it"
            )

    def _knows(self, fact: str) -> bool:
        return time.monotonic() < self._known.get(fact, 0)

    def _learn(self, fact: str) -> None:
        self._known[fact] = time.monotonic() + RECHECK_AFTER

    def _write(self, method: str, place: Mapping[str, str], **arguments: Any) -> Flow[Any]:
        send = getattr(_without_retries(self._client), method)
        try:
            return (yield self._step(send, **place, **arguments, **self._options))
        except Exception as error:
            if getattr(error, "status_code", None) != 409:
                raise
            raise Conflict from error

    def _step(self, method: Callable[..., Any], **arguments: Any) -> Step:
        call = functools.partial(method, **arguments)
        return Step(call, call if self._is_async else functools.partial(asyncio.to_thread, call))


def _without_retries(client: Any) -> Any:
    """After a lost reply, the client's own resend would conflict with the write that it repeats.

    We would take that for another writer's, and apply the change a second time.
    """
    if hasattr(client, "options"):  # Elasticsearch 8 and later
        return client.options(max_retries=0)
    twin = copy.copy(client)
    twin.transport = copy.copy(client.transport)
    twin.transport.max_retries = 0
    return twin
