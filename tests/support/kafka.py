"""Private Kafka servers, real and mock, and the clients that judge what we wrote to them."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

import confluent_kafka
from confluent_kafka import KafkaException, TopicPartition, admin

from tests.support.relay import Relay
from tests.support.servers import MissingServer, Server, certificate, free_port, program
from tests.support.waiting import PATIENCE, until

# The numbers of these requests in Kafka's protocol.
PRODUCE, HEARTBEAT, TXN_OFFSET_COMMIT, END_TXN = 0, 12, 28, 26

_JARS = Path(__file__).parents[2] / ".kafka"
_QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m")
_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "DIRECT",
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 3000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 300,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "num.io.threads": 4,
    "num.network.threads": 1,
}


def java(main, *arguments):
    """Return the command that runs a class from the jars that scripts/install-kafka installs."""
    if not _JARS.is_dir():
        raise MissingServer("kafka")
    quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return [program("java"), *_QUICK_START, quiet, "-cp", f"{_JARS}/*", main, *map(str, arguments)]


class _Administered:
    """What the tests do to a real Kafka, through its admin API."""

    SHORTEST_LEASE = 2
    replicas = 1

    @property
    def url(self):
        return f"kafka://{self.address}"

    def admin(self, call, *arguments):
        """Make one call, and return its results in a list."""
        client = admin.AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        answers = getattr(client, call)(*arguments)
        return [answer.result(PATIENCE) for answer in answers.values()]

    def describe(self, topic):
        """Return a topic's partitions, or None if there is no such topic."""
        settings = {"bootstrap.servers": self.address, "allow.auto.create.topics": False}
        client = admin.AdminClient(settings | {"log_level": 0})
        found = client.list_topics(topic, PATIENCE).topics[topic]
        return None if found.error else list(found.partitions.values())

    def create(self, topic, partitions=4, **settings):
        config = {name.replace("_", "."): str(value) for name, value in settings.items()}
        new = admin.NewTopic(topic, partitions, self.replicas, config=config)
        self.admin("create_topics", [new])
        until(lambda: self.describe(topic))

    def setting(self, topic, name):
        return self.admin("describe_configs", [admin.ConfigResource("topic", topic)])[0][name].value

    def delete(self, topic):
        self.admin("delete_topics", [topic])
        until(lambda: not self.describe(topic))

    def offsets(self, group, topic):
        """Return the offsets that a group has committed, by partition."""
        wanted = [confluent_kafka.ConsumerGroupTopicPartitions(group)]
        found = self.admin("list_consumer_group_offsets", wanted)[0].topic_partitions
        return {each.partition: each.offset for each in found if each.topic == topic}

    def set_offset(self, group, topic, offset, metadata=""):
        def is_set():  # a new broker's coordinator is still loading
            (answer,) = self.admin("alter_consumer_group_offsets", wanted)
            return not answer.topic_partitions[0].error

        place = [TopicPartition(topic, 0, offset, str(metadata))]
        wanted = [confluent_kafka.ConsumerGroupTopicPartitions(group, place)]
        until(is_set)

    def forget_offsets(self, group):
        """Do what Kafka does to a group that has been down for a week."""
        self.admin("delete_consumer_groups", [group])

    def delete_records(self, topic, before):
        """Move the start of the first partition, as retention does."""
        self.admin("delete_records", [TopicPartition(topic, 0, before)])


class Kafka(_Administered, Server):
    """Apache Kafka in KRaft mode. `wired_url` reaches it through `wire`, which a test can break.

    Clients connect to the address that a broker advertises, so the wire has a listener of its own.
    """

    def __init__(self, settings=None, number=1):
        super().__init__()
        self.user, self.number = None, number
        self.address, self._given = f"127.0.0.1:{self.port}", settings or {}
        self.ports = {"DIRECT": self.port, "WIRED": free_port(), "CONTROLLER": free_port()}
        self.protocols = dict.fromkeys(self.ports, "PLAINTEXT")
        self.nodes = [self]
        self.wire = Relay(self.ports["WIRED"]).__enter__()
        self.wired_url = f"kafka://127.0.0.1:{self.wire.port}"

    def __exit__(self, *_):
        self.wire.__exit__()
        super().__exit__()

    def prepare(self):
        def addresses(ports):
            return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())

        voters = (f"{node.number}@127.0.0.1:{node.ports['CONTROLLER']}" for node in self.nodes)
        ours = {
            "node.id": self.number,
            "log.dirs": self.folder / "data",
            "controller.quorum.voters": ",".join(voters),
            "listeners": addresses(self.ports),
            "advertised.listeners": addresses(self.ports | {"WIRED": self.wire.port}),
            "listener.security.protocol.map": ",".join(map(":".join, self.protocols.items())),
            "offsets.topic.replication.factor": len(self.nodes),
            "transaction.state.log.replication.factor": len(self.nodes),
        }
        lines = (f"{name}={value}\n" for name, value in (_SETTINGS | ours | self._given).items())
        (self.folder / "settings").write_text("".join(lines))
        cluster = "--cluster-id", "onceward-test-clusterA"
        self.run(*java("kafka.tools.StorageTool", "format", "--config", "settings", *cluster))

    def command(self):
        return java("kafka.Kafka", "settings")

    def ping(self):
        time.sleep(0.1)
        socket.create_connection(("127.0.0.1", self.port)).close()
        client = admin.AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        with contextlib.suppress(KafkaException):
            running = {node.number for node in self.nodes if node.process.poll() is None}
            return running <= client.list_topics(timeout=2).brokers.keys()


class SecuredKafka(Kafka):
    """One with listeners for TLS and for SCRAM, whose users may do only what an ACL allows."""

    PASSWORD = "p@ss/word"

    def prepare(self):
        self.certificate = certificate(self.folder)
        self.ports |= {"TLS": free_port(), "SCRAM": free_port()}
        self.protocols |= {"TLS": "SSL", "SCRAM": "SASL_SSL"}
        login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        self._given |= {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.certificate,
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.scram.scram-sha-512.sasl.jaas.config": login,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }
        super().prepare()

    def add_user(self, name, *grants):
        """Return a new user's URL. A grant is an operation, a kind of resource and a prefix."""
        method = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
        user = admin.UserScramCredentialUpsertion(name, method, self.PASSWORD.encode())
        self.admin("alter_user_scram_credentials", [user])
        for operation, kind, prefix in grants:
            rule = kind, prefix, "PREFIXED", f"User:{name}", "*", operation, "ALLOW"
            self.admin("create_acls", [admin.AclBinding(*rule)])
        where = f"{name}:{quote(self.PASSWORD, safe='')}@127.0.0.1:{self.ports['SCRAM']}"
        return f"kafka://{where}?sasl.mechanism=SCRAM-SHA-512&ssl.ca.location={self.certificate}"


class KafkaCluster(_Administered, contextlib.ExitStack):
    """Three brokers, each also a controller, with Kafka's default of one replica for a topic."""

    replicas = 3

    def __enter__(self):
        with contextlib.ExitStack() as starting:
            self.nodes = [starting.push(Kafka(number=number)) for number in (1, 2, 3)]
            for node in self.nodes:
                node.nodes = self.nodes
                node.prepare()
            for node in self.nodes:
                node.process = node.spawn(*node.command())
            until(self._is_up, patience=180)
            self.push(starting.pop_all())
        self.address = ",".join(node.address for node in self.nodes)
        return self

    def _is_up(self):
        with contextlib.suppress(OSError):
            return all(node.ping() for node in self.nodes)


class MockKafka(contextlib.AbstractContextManager):
    """librdkafka's mock cluster, which can answer with any error."""

    SHORTEST_LEASE = 2

    def __enter__(self):
        command = [sys.executable, Path(__file__).with_name("kafka_mock.py")]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.address = self.process.stdout.readline().strip()
        self.url = f"kafka://{self.address}"
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def call(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "\n"

    def create(self, topic, partitions=4):
        self.call("topic_create", topic, partitions, 1)

    def fail(self, api, *codes):
        """The next requests of that API key get these errors."""
        self.call("push_request_errors_array", api, *codes)


def records(bus, topic, count, isolation="read_committed"):
    """Read `count` records of a topic with a plain client, and any that follow at once."""
    settings = {
        "bootstrap.servers": bus.server.address,
        "group.id": "tap",
        "isolation.level": isolation,
        "fetch.wait.max.ms": 50,
    }
    with contextlib.closing(confluent_kafka.Consumer(settings)) as reader:
        numbers = reader.list_topics(topic, PATIENCE).topics[topic].partitions
        start = confluent_kafka.OFFSET_BEGINNING
        reader.assign([TopicPartition(topic, number, start) for number in numbers])
        return reader.consume(count, PATIENCE) + reader.consume(100, 0.2)


def put(bus, *values, topic=None, key=None, transaction=None, **more):
    """Write records as another system would, with no id. `transaction` is "commit" or "abort"."""
    settings = {"bootstrap.servers": bus.server.address, "linger.ms": 0}
    if transaction:
        settings["transactional.id"] = f"other-{bus.topic}"
    producer = confluent_kafka.Producer(settings)
    producer.list_topics(topic or bus.topic, PATIENCE)
    if transaction:
        producer.init_transactions(PATIENCE)
        producer.begin_transaction()
    for value in values:
        producer.produce(topic or bus.topic, value, key, **more)
    assert producer.flush(PATIENCE) == 0
    if transaction:
        getattr(producer, f"{transaction}_transaction")(PATIENCE)


def with_one_partition(bus, **settings):
    """Move the bus to a topic whose records are all in one order."""
    bus.topic += "-one"
    bus.server.create(bus.topic, 1, **settings)


def write_with_java(bus, topic, pairs):
    """Write keys and values with Kafka's own console producer."""
    where = "--bootstrap-server", bus.server.address, "--topic", topic
    keyed = "--reader-property", "parse.key=true"
    command = java("org.apache.kafka.tools.ConsoleProducer", *where, *keyed)
    lines = "".join(f"{key}\t{value}\n" for key, value in pairs)
    subprocess.run(command, input=lines.encode(), check=True, capture_output=True)


def read_with_java(bus, topic, count):
    """Return the committed values of a topic's first partition, by Kafka's own console consumer.

    It reads one more than `count`, which is a last record of ours unless there are too many.
    """
    put(bus, "the end", topic=topic, partition=0)
    where = "--bootstrap-server", bus.server.address, "--topic", topic, "--partition", 0
    how = "--offset", "earliest", "--isolation-level", "read_committed"
    limits = "--max-messages", count + 1, "--timeout-ms", PATIENCE * 1000
    command = java("org.apache.kafka.tools.consumer.ConsoleConsumer", *where, *how, *limits)
    values = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return values[:-1] if values[-1:] == ["the end"] else [*values, "(not the end)"]
