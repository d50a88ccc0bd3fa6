"""Looking topics up, creating them with enough replicas, and telling a remade one from the old."""

import concurrent.futures
import contextlib
import math
import time
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic  # type: ignore[attr-defined]

from onceward.keys.identity import digest
from onceward.messaging.brokers.base import TIMEOUT
from onceward.messaging.brokers.kafka.base import KafkaBase

_LOOKUP_TIMEOUT = TIMEOUT / 2
# Beyond this many topics, one list of the cluster's topics replaces a round trip for each.
_FEW_TOPICS = 8
_LISTING_SECONDS, _DEFAULTS_SECONDS, _WATCH_SECONDS = 2.0, 10.0, 1.0
# While many topics cannot be had, one of them is tried again in this time, on average.
_RETRY_SECONDS = 0.5
_REDIRECT_SECONDS = 0.25
_REPLICAS, _MIN_IN_SYNC_REPLICAS = 3, 2
_NO_TOPIC_ID = "A" * 22  # from a broker before 2.8
# The cluster answers, but does not let this client ask.
_NOT_TOLD = (KafkaError.CLUSTER_AUTHORIZATION_FAILED, KafkaError._UNSUPPORTED_FEATURE)


class TopicIdentity(NamedTuple):
    """What tells a topic from any other of its name. A part that Kafka does not give is empty."""

    cluster: str = ""
    topic_id: str = ""

    def is_same(self, other: "TopicIdentity") -> bool | None:
        """Return None if either has no id."""
        return self == other if self.topic_id and other.topic_id else None

    def replaces(self, other: "TopicIdentity") -> bool:
        """Return whether `other` was deleted, and this topic was made in its place."""
        return self.cluster == other.cluster and self.is_same(other) is False


class Topics:
    """Asks through `client`, a consumer or a producer, and through an admin client of its own."""

    def __init__(self, broker: KafkaBase, client: Any, may_create: bool) -> None:
        self._broker, self._client, self._may_create = broker, client, may_create
        self._admin_client: Any = None
        self._existing: set[str] = set()
        self._asked: set[str] = set()
        self._failures: dict[str, tuple[float, Any]] = {}
        self._defaults: dict[str, str] = {}
        self._list_at = self._read_defaults_at = -math.inf

    def ensure(self, topic: str) -> Any:
        """Create a missing topic if that is allowed. Return the KafkaError why it cannot be had.

        It raises `KafkaException` if the cluster does not answer.
        """
        if topic in self._existing:
            return None
        self._asked.add(topic)
        if len(self._asked) > _FEW_TOPICS and time.monotonic() >= self._list_at:
            listed = self._client.list_topics(timeout=_LOOKUP_TIMEOUT).topics
            self._existing = {name for name, each in listed.items() if each.error is None}
            self._list_at = time.monotonic() + _LISTING_SECONDS
        retry_at, error = self._failures.pop(topic, (-math.inf, None))
        if topic in self._existing:
            return None
        if time.monotonic() >= retry_at:
            error, others = self._look_up_or_create(topic), len(self._failures)
            retry_at = time.monotonic() + (others * _RETRY_SECONDS if others >= _FEW_TOPICS else 0)
        if error is None:
            self._existing.add(topic)
        else:
            self._failures[topic] = retry_at, error
        return error

    def forget(self, topic: str) -> None:
        """Have `ensure` look again, as the topic may have been deleted."""
        self._existing.discard(topic)

    def identify(self, topic: str) -> TopicIdentity:
        # A rebalance callback calls this. If it asked its own consumer, confluent-kafka would
        # forget the poll that is under way, and abort the process at that poll's next callback.
        metadata = self._admin().list_topics(topic, timeout=TIMEOUT)
        topic_id = ""
        if _has_controller(metadata):
            try:
                topic_id = _id_of(self._result(self.describe(topic), topic))
            except KafkaException as failure:
                if failure.args[0].code() not in _NOT_TOLD:
                    raise
        return TopicIdentity(digest(metadata.cluster_id)[:6].hex(), topic_id)

    def describe(self, topic: str) -> Any:
        """Return the future of a topic's description."""
        wanted = TopicCollection([topic])
        return self._admin().describe_topics(wanted, request_timeout=TIMEOUT)[topic]

    def wait(self, answer: concurrent.futures.Future[Any], topic: str, seconds: float) -> None:
        """Wait at most so long for the answer to an admin request about `topic`."""
        deadline = time.monotonic() + seconds
        while True:
            self.idle()  # a user's OAuth callback runs only during a poll
            left = max(min(deadline - time.monotonic(), _REDIRECT_SECONDS), 0)
            if concurrent.futures.wait([answer], left).done or not left:
                return
            self.redirect(topic)

    def redirect(self, topic: str) -> None:
        """Ask which broker takes admin requests. librdkafka would go on waiting for a dead one."""
        with contextlib.suppress(KafkaException):
            self._admin().list_topics(topic, timeout=0.01)  # a later answer counts too

    def idle(self) -> None:
        if self._admin_client is not None:
            self._admin_client.poll(0)

    def close(self) -> None:
        self._admin_client = None  # older versions of it have no close()

    def _look_up_or_create(self, topic: str) -> Any:
        metadata = self._client.list_topics(topic, timeout=_LOOKUP_TIMEOUT)
        error = metadata.topics[topic].error
        if not (_is_missing(error) and self._may_create):
            return error
        try:
            if _has_controller(metadata):
                self._create(topic, _answerer_of(metadata))
            elif len(metadata.brokers) == 1:
                self._have_broker_create(topic)
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                return failure.args[0]
        # A broker hears of a new topic a moment after the controller has made it.
        deadline = time.monotonic() + (_LOOKUP_TIMEOUT if _has_controller(metadata) else 0)
        while True:
            error = self._client.list_topics(topic, timeout=_LOOKUP_TIMEOUT).topics[topic].error
            if error is None or time.monotonic() >= deadline:
                return error
            time.sleep(0.02)

    def _create(self, topic: str, broker_id: int) -> None:
        """Create a topic with the cluster's defaults, unless they would leave it a single copy."""
        defaults = self._read_defaults(topic, broker_id)
        if defaults.get("auto.create.topics.enable") == "false":
            cause = f"the topic {topic} does not exist, and auto.create.topics.enable is off"
            raise KafkaException(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART, cause))
        by_default = int(defaults.get("default.replication.factor") or 1)
        has_minimum = int(defaults.get("min.insync.replicas") or 1) >= _MIN_IN_SYNC_REPLICAS
        # Metadata leaves out brokers that are down, so only the controller knows how many exist.
        for replicas in [by_default] if by_default > 1 else range(_REPLICAS, 0, -1):
            needs_minimum = replicas > _MIN_IN_SYNC_REPLICAS and not has_minimum
            config = {"min.insync.replicas": str(_MIN_IN_SYNC_REPLICAS)} if needs_minimum else {}
            new = NewTopic(topic, -1, replicas, config=config)
            try:
                answers = self._admin().create_topics([new], request_timeout=TIMEOUT)
                self._result(answers[topic], topic)
                return
            except KafkaException as failure:
                is_too_many = failure.args[0].code() == KafkaError.INVALID_REPLICATION_FACTOR
                if not is_too_many or replicas == by_default:
                    raise

    def _have_broker_create(self, topic: str) -> None:
        """Use auto-creation on a lone broker with no admin API, such as librdkafka's mock."""
        settings = self._broker.settings.for_admin() | {"allow.auto.create.topics": True}
        client = self._broker.make_client(Producer, settings, _ignore)
        client.list_topics(topic, timeout=_LOOKUP_TIMEOUT)

    def _read_defaults(self, topic: str, broker_id: int) -> dict[str, str]:
        """Return the broker's settings, or none if this client may not read them."""
        if time.monotonic() >= self._read_defaults_at:
            wanted = [ConfigResource("broker", str(broker_id))]
            (answer,) = self._admin().describe_configs(wanted, request_timeout=TIMEOUT).values()
            try:
                entries = self._result(answer, topic)
                self._defaults = {name: each.value for name, each in entries.items()}
            except KafkaException as failure:
                if failure.args[0].code() not in _NOT_TOLD:
                    raise
            self._read_defaults_at = time.monotonic() + _DEFAULTS_SECONDS
        return self._defaults

    def _admin(self) -> Any:
        if self._admin_client is None:
            settings = self._broker.settings.for_admin()
            self._admin_client = self._broker.make_client(AdminClient, settings, _ignore)
        return self._admin_client

    def _result(self, answer: concurrent.futures.Future[Any], topic: str) -> Any:
        self.wait(answer, topic, math.inf)  # the request has a time-out of its own
        return answer.result()


class TopicWatch:
    """Notices that a topic was made anew. librdkafka would go on reading it at the old offsets."""

    def __init__(self, topics: Topics, topic: str, identity: TopicIdentity) -> None:
        self._topics, self._topic, self._topic_id = topics, topic, identity.topic_id
        self._asked_at = time.monotonic()
        self._trusted_until = self._asked_at + 2 * _WATCH_SECONDS
        self._answer: concurrent.futures.Future[Any] | None = None
        self._was_remade = False

    def doubt(self) -> None:
        """Note that a connection has failed, so that anything may have happened unseen."""
        self._answer, self._trusted_until = None, -math.inf

    def was_remade(self, *, has_new_records: bool) -> bool:
        """Return what the last answer says. For new records, wait a little if that is too old."""
        if not self._topic_id:
            return False
        self._take_answer()
        now = time.monotonic()
        must_wait = has_new_records and now >= self._trusted_until
        if must_wait or now >= self._asked_at + _WATCH_SECONDS:
            if self._answer:
                self._topics.redirect(self._topic)
            self._answer, self._asked_at = self._topics.describe(self._topic), now
            if must_wait:  # with no answer, a broker that is down must not stop the others
                self._trusted_until = now + TIMEOUT
            self._topics.wait(self._answer, self._topic, 2 * _WATCH_SECONDS if must_wait else 0)
            self._take_answer()
        return self._was_remade

    def _take_answer(self) -> None:
        if not ((answer := self._answer) and answer.done()):
            return
        self._answer = None
        if not answer.exception():  # which the consumer meets and reports too
            self._trusted_until = self._asked_at + 2 * _WATCH_SECONDS
            self._was_remade |= _id_of(answer.result()) not in ("", self._topic_id)


def _has_controller(metadata: Any) -> bool:
    """Return whether there is a broker to send admin requests to."""
    return metadata.controller_id in metadata.brokers


def _answerer_of(metadata: Any) -> int:
    """Return the broker that gave this metadata, which is alive, if its id is known."""
    is_known = metadata.orig_broker_id in metadata.brokers
    return int(metadata.orig_broker_id if is_known else metadata.controller_id)


def _is_missing(error: Any) -> bool:
    return error is not None and error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART


def _id_of(description: Any) -> str:
    topic_id = str(description.topic_id or _NO_TOPIC_ID)
    return "" if topic_id == _NO_TOPIC_ID else topic_id


def _ignore(error: object) -> None:
    """Drop a connection's error, which the client that owns these topics reports too."""
