"""Locks in SQL. Each write is one conditional statement, so a paused process blocks nobody."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, Float, and_, bindparam, case, null, select

from onceward.coordination.backends import LOCK_KEPT, OVER, Action, LockCommand
from onceward.coordination.sql.tables import LOCKS
from onceward.storage.sql.bulk import update_owned
from onceward.storage.sql.columns import clock
from onceward.storage.sql.sweep import Sweeper
from onceward.versions import insert_once

_SWEEPER = Sweeper(LOCKS)

_c = LOCKS.c
_THE_ROW = _c.id == bindparam("p_id")
_IS_HELD = and_(_c.lease_until.is_not(None), _c.lease_until > clock())
_IS_OURS = and_(_THE_ROW, _c.owner == bindparam("p_owner"), _IS_HELD)
_UNTIL = clock(bindparam("p_lease", type_=Float))
_EXPIRY = clock(bindparam("p_life", type_=Float))

_READ = select(_c.owner, _c.first_token, _c.token, _IS_HELD.label("is_held"), clock().label("now"))
_READ = _READ.where(_THE_ROW)
_TAKE = (
    LOCKS.update()
    .where(_THE_ROW, _c.token == bindparam("p_seen"), ~_IS_HELD)
    .values(owner=bindparam("p_owner"), lease_until=_UNTIL, expires_at=_EXPIRY)
    .values(token=bindparam("p_token", type_=BigInteger))
)
_RENEWED = {
    "lease_until": case((_c.lease_until < _UNTIL, _UNTIL), else_=_c.lease_until),
    "expires_at": _EXPIRY,
}
_RENEW = LOCKS.update().where(_IS_OURS).values(_RENEWED)
_RELEASE = LOCKS.update().where(_IS_OURS).values(lease_until=null())


def apply_all(connection: Connection, commands: Sequence[LockCommand]) -> list[int]:
    """Apply the commands. Renewals for one length of lease share a statement."""
    alike: dict[float, dict[bytes, str]] = {}
    for command in commands:
        if command.action is Action.RENEW:
            alike.setdefault(command.lease, {})[command.name.id] = command.owner
    renewed: set[tuple[bytes, str]] = set()
    for lease, owners in alike.items():
        renewed |= update_owned(connection, _c.owner, owners, _IS_HELD, _RENEWED, _times(lease))
    return [
        1
        if command.action is Action.RENEW and (command.name.id, command.owner) in renewed
        else apply(connection, command)
        for command in commands
    ]


def _times(lease: float) -> dict[str, float]:
    return {"p_lease": lease, "p_life": lease + LOCK_KEPT}


def apply(connection: Connection, command: LockCommand) -> int:
    given = {"p_id": command.name.id, "p_owner": command.owner, **_times(command.lease)}
    if command.action is Action.RENEW:
        return connection.execute(_RENEW, given).rowcount
    if command.action is Action.RELEASE and connection.execute(_RELEASE, given).rowcount:
        _SWEEPER.sweep_if_due(connection, LOCK_KEPT)
        return 1
    row = connection.execute(_READ, given).first()
    if command.action is Action.RELEASE:
        return OVER if row and row.first_token <= command.token <= row.token else 0
    if not row:
        free = {"name": command.name.text, "owner": "", "first_token": 0, "token": 0}
        insert_once(connection, LOCKS, {"id": command.name.id, "expires_at": clock(60), **free})
        row = connection.execute(_READ, given).one()
    if row.is_held:
        return int(row.token) if row.owner == command.owner else 0
    # The clock is a lower bound, so that tokens still increase after the row has been swept.
    token = max(int(row.token) + 1, int(row.now * 1e6))
    taking = given | {
        "p_seen": row.token,
        "p_token": token,
        "first_token": row.first_token or token,
    }
    return token if connection.execute(_TAKE, taking).rowcount else 0
