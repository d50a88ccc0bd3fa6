"""Reading a kafka:// URL and a user's options into librdkafka's settings."""

import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from onceward.errors import ConfigurationError

_HOST = r"(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?"
_QUERY = r"(?:[\w.]+=[^&#]*(?:&|$))*"
_URL = re.compile(rf"kafka://(?:([^:@/?#]+):([^@/?#]*)@)?({_HOST}(?:,{_HOST})*)/?(?:\?({_QUERY}))?")
# The guarantees rest on these settings, so a user may not change them.
_RESERVED = (
    "acks",
    "request.required.acks",
    "enable.idempotence",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.partition.eof",
    "isolation.level",
    "group.id",
    "transactional.id",
    "delivery.report.only.error",
)
# librdkafka warns of each setting that is for the other kind of client.
_CONSUMER_ONLY = re.compile(
    r"group\.|session\.|heartbeat\.|max\.poll\.|auto\.offset\.|fetch\.|max\.partition\.|queued\."
    r"|partition\.assignment\.|check\.crcs|on_commit"
)
_PRODUCER_ONLY = re.compile(
    r"linger\.|batch\.|compression\.|queue\.buffering\.|partitioner|sticky\.|transaction\."
    r"|message\.timeout\.|delivery\.timeout\.|request\.timeout\.|retries|message\.send\."
)
_STATISTICS = re.compile(r"stats_cb|statistics\.")
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")

_logger = logging.getLogger("onceward.kafka")
_logger.addHandler(logging.NullHandler())


class Settings:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if not (match := _URL.fullmatch(url)):
            raise ConfigurationError(
                "the broker URL is malformed: expected kafka://user:password@host:port,host:port"
                "?setting=value, with characters such as @ / # ? in the password percent-encoded"
            )
        user, password, hosts, query = match.groups()
        self.hosts = sorted(h if re.search(r":\d+$", h) else f"{h}:9092" for h in hosts.split(","))
        self._given: dict[str, Any] = {"bootstrap.servers": ",".join(self.hosts), "logger": _logger}
        if user:
            self._given["security.protocol"] = "SASL_SSL"
            self._given |= {"sasl.username": unquote(user), "sasl.password": unquote(password)}
        pairs = (pair.partition("=") for pair in (query or "").split("&") if pair)
        # Not parse_qsl, which would take a password's + for a space.
        self._given |= {name: unquote(value) for name, _, value in pairs} | dict(options)
        if user and "sasl.mechanisms" not in self._given:
            self._given.setdefault("sasl.mechanism", "PLAIN")
        if taken := [name for name in _RESERVED if name in self._given]:
            raise ConfigurationError(f"onceward sets {taken[0]} itself: leave it out")
        if str(self._given.get("auto.offset.reset")).lower() in ("latest", "largest", "end"):
            raise ConfigurationError(
                "with auto.offset.reset=latest, a restart skips messages on any partition that "
                "has no commit yet: leave it out, and set the group's offsets before it starts"
            )
        # Kafka's own auto-creation gives a topic one copy by default, so `Topics` creates them.
        self._auto_create = str(self._given.pop("allow.auto.create.topics", "")).lower()
        if self._auto_create not in ("", *_TRUE, *_FALSE):
            raise ConfigurationError("allow.auto.create.topics is true or false")
        self._given["allow.auto.create.topics"] = False
        # librdkafka has announced that its default will change.
        self._given.setdefault("group.protocol", "classic")
        is_secret = re.compile(r"password|secret|passphrase|key\.pem").search
        self.secrets = [str(value) for name, value in self._given.items() if is_secret(name)]

    @property
    def has_generations(self) -> bool:
        """Whether the group uses the classic protocol."""
        return str(self._given["group.protocol"]).lower() != "consumer"

    @property
    def is_incremental(self) -> bool:
        """Whether a rebalance adds and takes single partitions, instead of replacing them all."""
        strategy = str(self._given.get("partition.assignment.strategy"))
        return not self.has_generations or "cooperative" in strategy

    def creates_topics(self, *, by_default: bool) -> bool:
        return self._auto_create in _TRUE if self._auto_create else by_default

    def for_consumer(self, group: str, lease: float) -> dict[str, Any]:
        session = max(int(lease * 1000), 1)
        defaults = {
            "session.timeout.ms": session,
            "heartbeat.interval.ms": max(min(session // 3, 3000), 1),
            "max.poll.interval.ms": max(session, 300_000),
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 50,
        }
        if not self.has_generations:  # then the broker sets these
            del defaults["session.timeout.ms"], defaults["heartbeat.interval.ms"]
        ours = {
            "group.id": group,
            "auto.offset.reset": "error",  # or librdkafka would skip a gap in silence
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
        }
        return defaults | self._without(_PRODUCER_ONLY) | ours

    def for_producer(self) -> dict[str, Any]:
        defaults = {"partitioner": "murmur2_random", "message.max.bytes": 1_048_588}  # as in Java
        return (
            defaults | self._without(_CONSUMER_ONLY) | {"enable.idempotence": True, "acks": "all"}
        )

    def for_admin(self) -> dict[str, Any]:
        return self._without(_CONSUMER_ONLY, _PRODUCER_ONLY, _STATISTICS)

    def _without(self, *others: re.Pattern[str]) -> dict[str, Any]:
        given = self._given.items()
        return {name: value for name, value in given if not any(o.match(name) for o in others)}
