"""Asks a Redis server how it could lose a write, and whether writes must wait for a replica."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import redis

from onceward.errors import UnsafeStore
from onceward.runtime.flow import Flow
from onceward.storage.redis.links import RawCommand
from onceward.storage.risks import NONE, Risk, Risks

Send = Callable[[Sequence[RawCommand]], Flow[list[Any]]]
Info = dict[str, str]

_FORBIDDEN = re.compile("NOPERM|permission|unknown command|unsupported|not allowed|disabled")
# The conclusions about a server can change only if one of these fields of INFO does.
_DECIDING_FIELDS = (
    *("run_id", "role", "master_replid", "sync_full", "sync_partial_ok"),
    *("aof_enabled", "maxmemory", "maxmemory_policy"),
)
_READ = "return redis.call('HMGET', KEYS[1], 'wait', ARGV[1])"
# A full Redis allows the HDEL, and then lets the script go on.
_WRITE = """redis.call('HDEL', KEYS[1], 'wait')
redis.call('HSET', KEYS[1], 'wait', ARGV[1], ARGV[2], ARGV[3])"""


@dataclass(frozen=True)
class Server:
    """The conclusions about one server."""

    risks: Risks = NONE
    has_replica: bool = False
    """Whether it has had a replica since it became a primary, even if none is connected now."""
    is_replica: bool = False
    policy: str = ""
    deciding_values: object = None

    def refuse(self, label: str, accepted: Risks) -> None:
        """Raise `UnsafeStore`, with the fix, for the risks that are not accepted."""
        problems = {
            Risk.RESTART: "has neither an append-only file nor a replica, so a restart would "
            "make it forget: set `appendonly yes` (redis-server --appendonly yes)",
            Risk.EVICTION: f"has the eviction policy {self.policy}, so it forgets when its "
            "memory is full: set `maxmemory-policy noeviction`",
            Risk.HIDDEN_POLICY: "does not show its eviction policy: make sure that it is "
            "noeviction, then pass allow_eviction=True or add ?allow_eviction=true to the URL",
        }
        found = [problem for risk, problem in problems.items() if risk in self.risks - accepted]
        if found and self is _WITHOUT_INFO:
            found = [
                "refuses INFO, which shows whether it evicts and has an append-only file or a "
                "replica: give this Redis user the permission +info"
            ]
        if found:
            raise UnsafeStore(
                f"{label} {'. It also '.join(found)}. To accept that effects may happen twice and "
                "messages be lost, pass allow_loss=True or add ?allow_loss=true to the URL"
            )


_WITHOUT_INFO = Server(frozenset({Risk.HIDDEN_POLICY, Risk.RESTART}))


def inspect(send: Send, history: bytes, known: Server | None) -> Flow[Server]:
    """Return the server's current state. This takes one round trip if it still matches `known`.

    `history` is the key of the hash that remembers the server's replicas.
    """
    # Managed services block CONFIG GET, but not INFO.
    if not (info := (yield from _info(send))):
        return _WITHOUT_INFO
    if info.get("role") == "slave":  # a replica refuses writes anyway
        return Server(is_replica=True)
    if known and known.deciding_values == _deciding_values(info):
        return known
    info = (yield from _info(send, "all")) or info
    # This also fails while the server loads its append-only file, which it then shows as off.
    has_replica, is_promoted = yield from _read_replica_history(send, history, info)
    risks, policy = set(), info.get("maxmemory_policy", "")
    if not policy:
        risks.add(Risk.HIDDEN_POLICY)
    elif policy != "noeviction" and info.get("maxmemory") != "0":
        risks.add(Risk.EVICTION)
    if not (info.get("aof_enabled") == "1" or has_replica or is_promoted):
        # A replica that is still copying is then the only way to make a write last.
        has_replica = _replicas(info)[1] > 0
        risks |= set() if has_replica else {Risk.RESTART}
    return Server(
        frozenset(risks), has_replica, policy=policy, deciding_values=_deciding_values(info)
    )


def _read_replica_history(send: Send, history: bytes, info: Info) -> Flow[tuple[bool, bool]]:
    """Return whether it has had a replica since it became a primary, and whether it was promoted.

    INFO counts the replicas that have connected since the server started, in either role. So a hash
    on the server keeps the last seen count for each run, and its field `wait` keeps the last
    conclusion across a restart.
    """
    run, term = info.get("run_id", "-"), info.get("master_replid", "-")
    wait, noted = (yield from _execute(send, "EVAL", _READ, 1, history, run)) or (None, None)
    online, copying = _replicas(info)
    joined = _synchronizations(info) - copying
    # A term is the life of one replication id. A promoted replica shows where its last one ended.
    follows_a_term = int(info.get("second_repl_offset", -1)) > 0
    # From Redis 7.0, a primary that restarted from a snapshot shows that offset too. But 7.0 also
    # counts the bytes received as a replica, which tells the two apart.
    is_promoted = int(info.get("total_net_repl_input_bytes", follows_a_term)) > 0
    is_promoted |= follows_a_term and ("cmdstat_replicaof" in info or "cmdstat_slaveof" in info)
    if noted:
        noted_term, noted_joined, was_promoted = noted.decode().split()
        is_new_term = follows_a_term and term != noted_term
        is_promoted |= is_new_term or was_promoted == "1"
        has_joined = joined > 0 and joined != int(noted_joined)  # CONFIG RESETSTAT lowers it
    else:
        is_new_term, has_joined = is_promoted, joined > 0
    has_replica = bool(online) or has_joined or (wait == b"1" and not is_new_term)
    now = b"%d" % has_replica, f"{term} {joined} {is_promoted:d}".encode()
    if (has_replica or is_promoted or wait) and now != (wait, noted):
        # A server that refuses writes can still replay.
        with contextlib.suppress(redis.ResponseError):
            yield from _execute(send, "EVAL", _WRITE, 1, history, now[0], run, now[1])
    return has_replica, is_promoted


def _synchronizations(info: Info) -> int:
    """Return how many times a replica has begun to follow the server since it started."""
    # A replica sends PSYNC, while `redis-cli --rdb` takes backups with SYNC.
    asked = _successful_calls(info, "psync")
    if "sync_full" not in info:
        return asked
    # One that gets the data on a second connection, as in Redis 8, sends PSYNC twice.
    served = int(info["sync_full"]) + int(info.get("sync_partial_ok", 0))
    return min(asked, served - _successful_calls(info, "sync"))


def _successful_calls(info: Info, command: str) -> int:
    counts = dict(re.findall(r"(\w+)=(\d+)", info.get(f"cmdstat_{command}", "")))
    return int(counts.get("calls", 0)) - int(counts.get("failed_calls", 0))


def _replicas(info: Info) -> tuple[int, int]:
    """Return how many replicas are online, and how many are still copying the data."""
    connected = int(info.get("connected_slaves", 0))
    lines = filter(None, (info.get(f"slave{number}") for number in range(connected)))
    behind = [line for line in lines if "state=online" not in line]
    online = connected - len(behind)
    # A backup has no port, and Valkey lists a replica's second connection apart.
    return online, sum("port=0," not in line and "rdb-channel" not in line for line in behind)


def _deciding_values(info: Info) -> object:
    return _replicas(info), [info.get(name) for name in _DECIDING_FIELDS]


def _info(send: Send, *section: str) -> Flow[Info]:
    reply = yield from _execute(send, "INFO", *section)
    if isinstance(reply, dict):  # redis-py has parsed it
        return {name: _as_sent(value) for name, value in reply.items()}
    return dict(re.findall(r"(?m)^(\w+):([^\r\n]*)", (reply or b"").decode(errors="replace")))


def _as_sent(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={part}" for name, part in value.items())
    return str(value)


def _execute(send: Send, *command: object) -> Flow[Any]:
    """Return the reply, or None if this user may not run the command."""
    (reply,) = yield from send([command])
    if not isinstance(reply, Exception):
        return reply
    if _FORBIDDEN.search(str(reply)):
        return None
    raise reply
