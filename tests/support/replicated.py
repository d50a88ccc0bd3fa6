"""Redis with replicas that take over: a pair under Sentinel, and a cluster."""

import contextlib

import redis

from tests.support.servers import Redis, RedisCluster, free_port, program
from tests.support.waiting import until

_QUICK_SYNC = "--repl-diskless-sync-delay", "0"


def is_in_step(replica):
    with contextlib.suppress(redis.RedisError):
        return replica.client.info("replication").get("master_link_status") == "up"


def cut_off_replicas(primary):
    """As a network fault would: its replicas hear no more, and it goes on taking writes."""
    primary.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    primary.client.execute_command("CLIENT", "KILL", "TYPE", "replica")


class Sentinel(Redis):
    def __init__(self, primary, *settings):
        super().__init__()
        self.settings = [
            f"sentinel monitor shop 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds shop 1500",
            "sentinel failover-timeout shop 3000",
            *settings,
        ]

    def prepare(self):
        (file := self.folder / "sentinel.conf").write_text("\n".join(self.settings) + "\n")
        file.chmod(0o666)

    def command(self):
        where = "--bind", "127.0.0.1", "--port", self.port
        return [program("redis-server"), self.folder / "sentinel.conf", "--sentinel", *where]


class SentinelPair(contextlib.ExitStack):
    def __enter__(self):
        with contextlib.ExitStack() as starting:
            self.primary = starting.enter_context(Redis(*_QUICK_SYNC))
            following = "--replicaof", "127.0.0.1", self.primary.port
            self.replica = starting.enter_context(Redis(*_QUICK_SYNC, *following))
            until(lambda: is_in_step(self.replica))
            self.sentinel = starting.enter_context(Sentinel(self.primary))
            until(self._knows_the_replica)
            self.push(starting.pop_all())
        # The first sentinel is not there.
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}/shop"
        return self

    def _knows_the_replica(self):
        known = self.sentinel.client.sentinel_slaves("shop")
        return [each["master-link-status"] for each in known] == ["ok"]

    def has_failed_over(self):
        return self.sentinel.client.sentinel_master("shop")["port"] == self.replica.port

    @contextlib.contextmanager
    def empty(self):
        self.primary.client.flushall()
        yield self.url


class ReplicatedCluster(RedisCluster):
    """Three primaries with a replica each. `primary` and `replica` are the second's."""

    OPTIONS = (*_QUICK_SYNC, "--cluster-node-timeout", 1500, "--cluster-replica-validity-factor", 0)

    def __enter__(self):
        super().__enter__()
        try:
            replicas = [self._add_replica(node) for node in self.nodes]
            until(lambda: all(map(is_in_step, replicas)))
            until(lambda: all(self._replicas_known_to(n) == 3 for n in self.nodes + replicas))
        except BaseException:
            self.close()
            raise
        self.primary, self.replica = self.nodes[1], replicas[1]
        return self

    def has_failed_over(self):
        return self.replica.client.info("replication")["role"] == "master"

    def _add_replica(self, primary):
        def follow():
            with contextlib.suppress(redis.ResponseError):  # it has not met its primary yet
                return node.client.execute_command("CLUSTER REPLICATE", its_id)

        node = self.enter_context(self.new_node(free_port()))
        primary.client.execute_command("CLUSTER MEET", "127.0.0.1", node.port, node.options[3])
        its_id = primary.client.execute_command("CLUSTER MYID")
        until(follow)
        return node

    @staticmethod
    def _replicas_known_to(node):
        known = node.client.execute_command("CLUSTER NODES").values()
        return sum("slave" in each["flags"] for each in known)
