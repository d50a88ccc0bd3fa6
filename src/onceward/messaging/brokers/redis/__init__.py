"""Redis Streams as a broker."""

import functools
import json
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import redis
from redis.exceptions import NoScriptError

from onceward.errors import ConfigurationError
from onceward.flow import run
from onceward.messaging.brokers.base import Broker, Postponed, Publisher, Source, Terms, Verdict
from onceward.messaging.brokers.leased import Entry, LeasedSource
from onceward.messaging.message import (
    BATCH_BYTES,
    Message,
    decode,
    header_text,
    headers_as_json,
    raw,
)
from onceward.storage.base import Store
from onceward.storage.redis import RedisStore
from onceward.storage.redis_links import ClientLink
from onceward.storage.redis_scripts import Script

_PUBLISH, _GROUP = (
    Script(resources.files(__name__).joinpath(name).read_text())
    for name in ("publish.lua", "group.lua")
)


class Streams(Broker):
    def __init__(self, store: Store) -> None:
        assert isinstance(store, RedisStore)
        if store.needs_loop:
            raise ConfigurationError(
                "a broker is read by a thread of its own, which cannot use an async client: "
                "give it as a URL or a sync client"
            )
        super().__init__(store.label)
        self._store = store

    def source(self, terms: Terms) -> Source:
        return _Source(self._connect(), terms)

    def publisher(self) -> Publisher:
        return _Publisher(self, self._connect())

    def describe(self, cause: BaseException | str) -> str:
        return self._store.describe(cause)

    def _connect(self) -> "_Link":
        run(self._store.prepare(allow_eviction=False))
        self._store.client.ping()
        return _Link(self._store)


class _Link:
    def __init__(self, store: RedisStore) -> None:
        self._store, self._raw = store, ClientLink(lambda: store.client)

    def ask(self, *command: Any, durably: bool = False) -> Any:
        (reply,) = run((self._store.script_link if durably else self._raw).send([command]))
        if not isinstance(reply, Exception):
            return reply
        if isinstance(reply, redis.ReadOnlyError) or "READONLY" in str(reply):
            raise self._store.rejected(f"READONLY {reply}")
        raise reply

    def evaluate(self, script: Script, keys: Sequence[str], *arguments: Any) -> Any:
        # A failover that loses a group's progress only brings duplicates, which the inbox knows.
        ask = functools.partial(self.ask, durably=script is _PUBLISH)
        try:
            return ask("EVALSHA", script.sha, len(keys), *keys, *arguments)
        except NoScriptError:
            return ask("EVAL", script.source, len(keys), *keys, *arguments)


class _Publisher(Publisher):
    is_atomic = True

    def __init__(self, broker: Broker, link: _Link) -> None:
        self._broker, self._link = broker, link

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[Verdict]:
        arguments: list[object] = []
        for message in messages:
            key = raw(message.partition_key)
            fields = ["id", message.id, "partition_key", key or b"", "body", message.body]
            fields += ["headers", headers_as_json(message) or ""] if message.headers else []
            fields += ["empty_key", "1"] if key == b"" else []
            arguments += [len(fields), *fields]
        try:
            self._link.evaluate(_PUBLISH, [topic], *arguments)
        except redis.ResponseError as error:
            return [Postponed(str(self._broker.unavailable(error)))] * len(messages)
        return [None] * len(messages)


class _Source(LeasedSource):
    def __init__(self, link: _Link, terms: Terms) -> None:
        super().__init__(terms)
        self._link = link
        # A cluster keeps the lease in its stream's slot.
        tag = re.match(r"[^{]*\{([^}]+)\}", terms.topic)
        names = json.dumps([terms.topic, terms.group], ensure_ascii=False, separators=(",", ":"))
        self._keys = [terms.topic, f"onceward:group:{{{tag[1] if tag else terms.topic}}}:{names}"]
        self._newest: bytes | None = None
        self._call("join")

    def is_drained(self) -> bool:
        return bool(self._call("drained"))

    def _take(self, most: int, after: str | None, wait: float) -> list[Entry] | None:
        if wait and self._newest:
            # Only a look: taking must be one step with the check of the lease.
            block = ("COUNT", 1, "BLOCK", max(int(wait * 1000), 1))
            self._link.ask("XREAD", *block, "STREAMS", self.terms.topic, self._newest)
        reply = self._call("take", most, f"({after}" if after else "-", BATCH_BYTES)
        if not reply:
            return None
        self._newest, entries = reply
        return [(place.decode(), self._decode(fields)) for place, fields in entries]

    def _decode(self, pairs: list[bytes]) -> tuple[Message, str | None]:
        fields = dict(zip(pairs[::2], pairs[1::2], strict=True))
        key = b"" if b"empty_key" in fields else fields.get(b"partition_key") or None
        body, fault = fields.get(b"body"), None
        if body is None:
            body = json.dumps({header_text(k): header_text(v) for k, v in fields.items()}).encode()
            fault = "it has no field named body; its fields are kept as the body"
        message, other = decode(
            self.terms.topic, fields.get(b"id"), body, key, fields.get(b"headers")
        )
        return message, fault or other

    def _lead(self) -> bool:
        return bool(self._call("lead"))

    def _keep(self, places: Sequence[str]) -> bool:
        return not places or bool(self._call("keep", *places) == len(places))

    def _remove(self, places: Sequence[str]) -> int:
        return int(self._link.ask("XACK", self.terms.topic, self.terms.group, *places))

    def _release(self) -> None:
        self._call("release")

    def _sweep(self) -> bool:
        return bool(self._call("trim", int(self.terms.retention * 1000)))

    def _call(self, action: str, *arguments: object) -> Any:
        terms = self.terms
        who = (terms.group, terms.owner, max(int(terms.lease * 1000), 1), int(terms.ordered))
        return self._link.evaluate(_GROUP, self._keys, action, *who, *arguments)
