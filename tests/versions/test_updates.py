"""`update_versioned`: conflicts, expected versions and ETags."""

import subprocess

import httpx
import pytest
import sqlalchemy as sa

from onceward import InvalidValue, NotFound, VersionConflict, VersionRequired
from onceward.versions import etag, if_match, update_versioned
from tests.support.scripted import Scripted, reply
from tests.support.servers import end_daemon, free_port
from tests.support.tables import ACCOUNTS, column, engine_for
from tests.versions.helpers import ACCOUNT, Overdrawn, debit, interfering, only, put, race


def debit_25(engine, _):
    paid = 0
    for _ in range(25):
        try:
            paid += bool(update_versioned(engine, ACCOUNTS, ACCOUNT, debit))
        except Overdrawn:
            continue
    return paid


def test_200_debits_on_a_balance_of_190(setup, engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=190)
    assert sum(race(setup, debit_25, 8)) == 190
    assert column(engine, ACCOUNTS.c.balance) + column(engine, ACCOUNTS.c.version) == [0, 190]


def test_a_conflict_is_tried_again_on_the_fresh_row(engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10, version=None)
    seen = []
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, interfering(engine, seen, 2)) == 3
    assert (seen, column(engine, ACCOUNTS.c.balance)) == ([None, 1, 2], [7])
    options = {"attempts": 4, "lock_after": None}
    with pytest.raises(VersionConflict, match="each of 4 attempts"):
        update_versioned(engine, ACCOUNTS, ACCOUNT, interfering(engine, [], 9), **options)


@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=str)
def test_after_three_conflicts_the_row_is_locked(engine, options):
    def change(row):
        with engine.connect() as other:
            try:
                if engine.name == "sqlite":
                    other.exec_driver_sql("PRAGMA busy_timeout = 0")
                other.execute(ACCOUNTS.select().with_for_update(nowait=True))
                other.execute(ACCOUNTS.update().values(version=ACCOUNTS.c.version + 1))
                other.commit()
            except sa.exc.OperationalError:
                pass
            other.invalidate()
        return debit(row)

    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    assert update_versioned(engine.execution_options(**options), ACCOUNTS, ACCOUNT, change) == 4


def test_what_the_function_raises_or_returns(engine):
    def raising(row):
        calls.append(1)
        raise error

    put(engine, ACCOUNTS, **ACCOUNT, balance=1)
    calls, error = [], VersionConflict("the caller's own")
    with pytest.raises(VersionConflict) as raised:
        update_versioned(engine, ACCOUNTS, ACCOUNT, raising)
    assert (raised.value, calls) == (error, [1])
    for bad in (None, {"balanse": 1}, {"version": 9}):
        with pytest.raises(InvalidValue):
            update_versioned(engine, ACCOUNTS, ACCOUNT, lambda _, bad=bad: bad)
    with pytest.raises(NotFound):
        update_versioned(engine, ACCOUNTS, {"id": 2}, debit)
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, lambda _: {}) == 0
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, lambda row: dict(row._mapping)) == 1
    assert engine.pool.checkedout() == 0


def test_expect_never_runs_on_another_version(engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    seen = []
    with pytest.raises(VersionConflict, match="at version 1"):
        update_versioned(engine, ACCOUNTS, ACCOUNT, interfering(engine, seen, 1), expect=0)
    assert seen == [0]
    for header in ('"0"', 'W/"0"', '"0-gzip"', '"1-x"', 'w/"1"', "1", '"11"'):
        with pytest.raises(VersionConflict) as raised:
            update_versioned(engine, ACCOUNTS, ACCOUNT, debit, expect=if_match(header))
        assert raised.value.status_code == 412
    for version, header in enumerate([etag(1), '"9", "2"', "*", 'W/"4"', '"5-gzip"'], start=2):
        assert (
            update_versioned(engine, ACCOUNTS, ACCOUNT, debit, expect=if_match(header)) == version
        )
    with pytest.raises(VersionRequired) as raised:
        if_match(None)
    assert raised.value.status_code == 428


@pytest.mark.parametrize("as_seen", [lambda seen: seen, lambda seen: if_match(etag(seen))])
def test_a_null_version_is_checked_like_any_other(engine, as_seen):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10, version=None)
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, debit, expect=as_seen(None)) == 1
    with engine.connect() as db:
        for given in (engine, db):
            with pytest.raises(VersionConflict, match="at version 1"):
                update_versioned(given, ACCOUNTS, ACCOUNT, debit, expect=as_seen(None))
    assert column(engine, ACCOUNTS.c.balance) == [9]


@only("sqlite")
def test_an_etag_that_has_been_through_nginx(engine, stack, tmp_path, nginx):
    def serve(request):
        change = debit if request.method == "PATCH" else lambda _: {}
        try:
            expect = if_match(request.headers.get("If-Match", "*"))
            version = update_versioned(engine, ACCOUNTS, ACCOUNT, change, expect=expect)
        except VersionConflict as error:
            return reply(error.status_code)
        return reply(200, b"text " * 100, ETag=etag(version), Content_Type="text/html")

    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    origin, port = stack.enter_context(Scripted()), free_port()
    origin.usual = serve
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    (tmp_path / "nginx.conf").write_text(
        "pid nginx.pid; events {} http { access_log off; gzip on;"
        + "".join(f"{kind}_temp_path tmp;" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {origin.url}; }} }} }}"
    )
    stack.callback(end_daemon, tmp_path / "nginx.pid")
    subprocess.run([nginx, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"], check=True)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        tag = client.get("/").headers["ETag"]
        statuses = [client.patch("/", headers={"If-Match": tag}).status_code for _ in range(2)]
    assert (tag, statuses, column(engine, ACCOUNTS.c.balance)) == ('W/"0"', [200, 412], [9])


@only("postgresql")
def test_a_commit_whose_reply_is_lost_is_not_tried_again(setup, engine, relayed):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    relay, url = relayed(setup[1][0])
    relay.lose_reply_to(b"COMMIT")
    with pytest.raises(sa.exc.OperationalError):
        update_versioned(engine_for(url), ACCOUNTS, ACCOUNT, debit)
    assert column(engine, ACCOUNTS.c.balance) == [9]
