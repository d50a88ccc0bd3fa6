"""One contract for every kind of `db`."""

import asyncio
import contextlib
import threading
import uuid
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

import onceward
from onceward import TransactionMisuse, aio, idempotent, on_commit, outside, versions
from onceward.coordination import Lock
from onceward.keys import rows
from tests.support import adapters
from tests.support.adapters import RolledBack
from tests.support.stores import LEDGER, entries, states, write
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.migrated

ACCOUNTS = sa.Table(
    "accounts",
    sa.MetaData(),
    sa.Column("id", sa.Uuid, primary_key=True),
    sa.Column("status", sa.String(10)),
    sa.Column("balance", sa.Numeric(10, 0, asdecimal=False)),
    sa.Column("notes", sa.JSON().with_variant(JSONB(), "postgresql")),
    sa.Column("version", sa.Integer, nullable=False, default=1),
)


def libraries(wanted=lambda kind, store: True):
    cases = [pytest.param(*c, id=f"{c[0].__name__}-{c[1]}") for c in adapters.ALL if wanted(*c)]
    return pytest.mark.parametrize(("library", "sql_store"), cases, indirect=True)


every = libraries()
on_postgresql = libraries(lambda kind, store: store == "postgresql")
on_servers = libraries(lambda kind, store: store != "sqlite")
plain = libraries(lambda kind, store: kind.is_plain)
observable = libraries(lambda kind, store: not kind.is_plain)


@pytest.fixture
def library(request, sql_store, engine):
    with contextlib.ExitStack() as stack:
        yield request.param(sql_store, stack)


@pytest.fixture
def debit(library):
    @library.atomic(name="debit", ignore="then", wait=0.05)
    def debit(db, key, then=None):
        library.write(db, key)
        if then:
            then(db)
        return uuid.uuid4()

    return debit


def decline(db):
    raise ValueError("declined")


@every
@pytest.mark.migrated(False)
def test_writes_and_key_commit_together_or_not_at_all(library, debit, engine):
    with library.transaction() as db:  # with no tables yet
        debit(db, "A")
        raise RolledBack
    with library.transaction() as db:
        library.write(db, "before")
        with pytest.raises(ValueError, match="declined"):
            debit(db, "B", decline)
        receipt = debit(db, "A", lambda db: debit(db, "inner"))
        assert debit(db, "A") == receipt
    with library.transaction() as db:
        assert debit(db, "A") == receipt
    assert entries(engine) == ["before", "A", "inner"]
    assert states(engine) == {"A": "done", "inner": "done"}


@every
def test_a_database_error_is_the_librarys_own_and_undoes_only_the_call(library, debit, engine):
    onceward.migrate(engine)
    with library.transaction() as db:
        with pytest.raises(library.integrity_error):
            debit(db, "A", lambda db: library.execute(db, "INSERT INTO ledger VALUES (9, NULL)"))
        debit(db, "A")
    assert entries(engine) == ["A"]


@on_servers
def test_a_duplicate_does_not_run_beside_the_first(library, debit, engine):
    onceward.migrate(engine)
    rival = onceward.atomic(key="key", name="debit")(lambda db, key: write(db, key) and "theirs")
    with engine.begin() as other:
        rival(other, "A")
        with library.transaction() as db, pytest.raises(onceward.InProgress):
            debit(db, "A")
    with library.transaction() as db:
        assert debit(db, "A") == "theirs"
    assert entries(engine) == ["A"]


@every
def test_a_commit_inside_commits_nothing(library, debit, engine):
    onceward.migrate(engine)
    with library.transaction() as db:
        with pytest.raises(Exception, match=r"commit\(\) inside|must not commit|'atomic' block"):
            debit(db, "A", library.commit)
        raise RolledBack
    assert (entries(engine), states(engine)) == ([], {})


@on_postgresql
def test_a_commit_in_sql_commits_nothing(library, debit, engine):
    onceward.migrate(engine)
    with contextlib.suppress(Exception), library.transaction() as db:
        debit(db, "A", lambda db: library.execute(db, "COMMIT"))
    assert (entries(engine), states(engine)) == ([], {})


@on_postgresql
def test_a_lost_claim_stops_the_callers_commit(library, debit, engine):
    onceward.migrate(engine)

    def start_anew(db):
        for sql in ("ROLLBACK", "BEGIN"):
            library.execute(db, sql)
        library.write(db, "without a key")

    lost = []
    with contextlib.suppress(Exception), library.transaction() as db:
        try:
            debit(db, "A", start_anew)
        except onceward.TransactionLost as error:
            lost.append(error)
    assert (len(lost), entries(engine)) == (1, [])
    # Its function could have committed in between, where we cannot see it.
    assert states(engine) == ({"A": "unknown"} if library.is_plain else {})


@libraries(
    lambda kind, _: kind in (adapters.Django, adapters.PsycopgInAutocommit, adapters.Asyncpg)
)
def test_outside_a_transaction_it_is_refused(library, debit, engine):
    for call in (
        lambda: debit(library.db, "A"),
        lambda: library.helper("send")(library.db, "t", 1),
    ):
        with pytest.raises(TransactionMisuse, match="needs a transaction"):
            call()
    assert entries(engine) == []


@every
def test_send_commits_with_the_transaction(library, engine):
    onceward.migrate(engine)
    for id_ in ("undone", "kept"):
        with library.transaction() as db:
            library.helper("send")(db, "paid", {"a": "100%"}, id=id_, headers={"h": "é"})
            if id_ == "undone":
                raise RolledBack
    seen = []
    onceward.messaging.Consumer(engine, "paid", lambda db, m: seen.append(m), group="g").drain()
    assert [(m.id, m.json(), m.headers) for m in seen] == [("kept", {"a": "100%"}, {"h": "é"})]


@every
@pytest.mark.thorough("mysql", "sqlite", "OnPsycopg2", "InAutocommit")
@pytest.mark.migrated(False)
def test_a_delay_and_a_cancel_commit_with_the_transaction(library, engine):
    send, cancel = library.helper("send"), library.helper("cancel")
    with library.transaction() as db:  # with no tables yet
        send(db, "t", "plain")
        for id_ in ("kept", "cancelled é"):
            send(db, "t", id_, id=id_, at=datetime(2020, 1, 1, tzinfo=UTC))
        send(db, "t", "now", delay=0)
        send(db, "t", "later", delay=3600)
    with library.transaction() as db:
        send(db, "t", "undone", delay=0)
        assert cancel(db, "t", "kept")
        raise RolledBack
    with library.transaction() as db:
        assert [cancel(db, "t", "cancelled é") for _ in range(2)] == [True, False]
    seen = []
    onceward.messaging.Consumer(engine, "t", lambda db, m: seen.append(m.json()), group="g").drain()
    assert seen == ["plain", "kept", "now"]


@every
def test_the_versions_helpers(library, engine):
    ACCOUNTS.create(engine)
    where, seen = {"id": uuid.uuid4()}, []
    row = where | {"status": "NEW", "balance": 10, "notes": {"a": [1]}}
    machine = (aio if library.is_async else versions).StateMachine(
        ACCOUNTS.c.status, {"NEW": ["PAID"]}
    )

    def change(row):
        seen.append((row.id, row.notes))
        return {"balance": row.balance - 1, "notes": row.notes | {"b": "text"}}

    with library.transaction() as db:
        assert [library.helper("insert_once")(db, ACCOUNTS, row) for _ in range(2)] == [True, False]
        assert library.helper("upsert")(db, ACCOUNTS, row | {"balance": 20})
        assert library.helper("update_versioned")(db, ACCOUNTS, where, change) == 3
        assert [library.wait(machine.advance(db, where, "PAID")) for _ in range(2)] == [True, False]
    with library.transaction() as db:
        library.helper("update_versioned")(db, ACCOUNTS, where, change)
        with pytest.raises(library.integrity_error):
            library.helper("insert_once")(db, LEDGER, {"id": 1, "entry": None})
        raise RolledBack
    assert seen[0] == (where["id"], {"a": [1]})
    with engine.connect() as db:
        assert db.execute(ACCOUNTS.select()).one()[1:] == ("PAID", 19, {"a": [1], "b": "text"}, 4)


@libraries(lambda kind, _: issubclass(kind, adapters.Asyncpg))
def test_asyncpgs_json_decoding_stays_as_it_was(library, debit):
    def decoded():
        return library.wait(library.db.fetchval("""SELECT '{"a": 1}'::jsonb"""))

    before = decoded()
    with library.transaction() as db:
        debit(db, "A")
    assert decoded() == before


@on_servers
@pytest.mark.thorough("SqlAlchemySession-mysql", "OnPsycopg2", "JsonCodec", "InAutocommit")
def test_the_sweep_leaves_the_callers_connection_alone(library, engine):
    brief = library.atomic(name="brief", ttl=0.01)(lambda db, key: None)

    def keys():
        with engine.connect() as other:
            return other.scalars(sa.select(rows.KEYS.c.key)).all()

    with library.transaction() as db:
        brief(db, "old")

    def is_swept():
        with library.transaction() as db:
            library.write(db, "never committed")
            brief(db, uuid.uuid4())
            raise RolledBack
        return not keys()

    until(lambda: library.wait(_a_turn_of_the_loop(library)) or is_swept())
    assert entries(engine) == []


def _a_turn_of_the_loop(library):
    return asyncio.sleep(0.01) if library.is_async else None


@on_servers
@pytest.mark.parametrize("how", ["write", "send", "swallowed"])
@pytest.mark.thorough("OnPsycopg2", "JsonCodec", "InAutocommit")
def test_a_write_on_another_connection_is_refused(library, debit, engine, new_store, how):
    onceward.migrate(engine)
    # A message would be sent twice from any database.
    beside = sa.create_engine(new_store("sqlite")) if how == "send" else engine

    def write_beside(db):
        with contextlib.suppress(*[Exception] * (how == "swallowed")), beside.begin() as other:
            onceward.messaging.send(other, "t", 1) if how == "send" else write(other, "beside")

    def on_purpose(db):
        with outside():
            write_beside(db)

    with library.transaction() as db:
        with pytest.raises(TransactionMisuse, match=r"another connection.*outside\(\)"):
            debit(db, "A", write_beside)
        debit(db, "B", on_purpose)
    assert entries(engine) == ["B", *["beside"] * (how != "send")]


@observable
@pytest.mark.thorough("mysql")
def test_on_commit_runs_after_the_real_commit_only(library, debit, engine):
    onceward.migrate(engine)
    seen = []

    def noting(name, then=lambda db: None):
        return lambda db: (on_commit(lambda: seen.append((name, entries(engine)))), then(db))

    with library.transaction() as db:
        debit(db, "A", noting("rolled back"))
        raise RolledBack
    with library.transaction() as db:
        with pytest.raises(ValueError, match="declined"):
            debit(db, "B", noting("undone", decline))
        with pytest.raises(ValueError, match="declined"):
            debit(
                db, "B", lambda db: (debit(db, "C", noting("undone with its caller")), decline(db))
            )
        debit(db, "A", noting("kept"))
        assert seen == []
    with library.transaction() as db:
        debit(db, "A", noting("replayed"))
    assert seen == [("kept", ["A"])]


@plain
def test_what_needs_to_see_the_commit_is_refused(library, debit, engine, new_store):
    lock = Lock(new_store("sqlite"), "n", wait=0)

    def locking(db):
        with lock:
            pass

    leased = library.decorated(
        idempotent(new_store("sqlite"), key="key", name="n"), lambda db, key: library.write(db, key)
    )
    with library.transaction() as db:
        for work in (locking, lambda db: on_commit(print)):
            with pytest.raises(TransactionMisuse, match="cannot see when"):
                debit(db, "A", work)
    with library.transaction() as db:
        for key in ("writes", "comes after a write"):
            with pytest.raises(TransactionMisuse, match="use @atomic"):
                leased(db, key)
        raise RolledBack
    lock.acquire().release()


@observable
@pytest.mark.parametrize("ending", ["commit", "rollback", "lost"])
@pytest.mark.thorough("mysql")
def test_a_lock_is_held_until_the_transaction_ends(library, debit, engine, new_store, ending):
    onceward.migrate(engine)
    store, helds = new_store("sqlite"), []

    def locking(db):
        with Lock(store, "n", wait=0) as held:
            helds.append(held)

    def is_free():
        answers = []

        def probe():
            with contextlib.suppress(onceward.LockTimeout), Lock(store, "n", wait=0):
                answers.append(True)

        (thread := threading.Thread(target=probe)).start()
        thread.join(PATIENCE)
        return bool(answers)

    refusal = pytest.raises(onceward.LockLost) if ending == "lost" else contextlib.nullcontext()
    with refusal, library.transaction() as db:
        debit(db, "A", locking)
        assert not is_free()
        debit(db, "B", locking)
        assert (is_free(), helds[0].token) == (False, helds[1].token)
        if ending == "rollback":
            raise RolledBack
        if ending == "lost":
            helds[0]._until = 0
    assert is_free()
    assert entries(engine) == (["A", "B"] if ending == "commit" else [])


@observable
@pytest.mark.parametrize("commits", [True, False])
def test_a_leased_functions_key_follows_its_writes(library, engine, new_store, commits):
    store = new_store("sqlite")

    def place(db, key, writes=True):
        library.write(db, key) if writes else library.execute(db, "SELECT 1")
        return uuid.uuid4()

    place = library.decorated(idempotent(store, key="key", name="place", wait=0), place)
    with library.transaction() as db:
        first = place(db, "A")
        assert place(db, "A") == first
        place(db, "only reads", False)
        assert states(store) == {"A": "running", "only reads": "done"}
        if not commits:
            raise RolledBack
    assert (entries(engine), states(store)["A"]) == (
        (["A"], "done") if commits else ([], "unknown")
    )


@libraries(lambda kind, store: store == "mysql")
@pytest.mark.parametrize("ending", ["raises", "the caller rolls back", "commits"])
def test_a_write_that_mysql_cannot_roll_back_makes_the_key_unknown(library, debit, engine, ending):
    onceward.migrate(engine)
    with engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ENGINE = MyISAM"))
    with contextlib.suppress(ValueError), library.transaction() as db:
        debit(db, "A", decline if ending == "raises" else None)
        if ending != "commits":
            raise RolledBack
    with contextlib.suppress(onceward.OutcomeUnknown), library.transaction() as db:
        debit(db, "A")
    assert entries(engine) == ["A"]
    assert states(engine) == {"A": "done" if ending == "commits" else "unknown"}


@libraries(lambda kind, store: store == "mysql")
def test_the_snapshot_is_taken_at_the_handlers_first_read(library, debit, engine):
    with library.transaction() as db:  # an engine's first call reads the tables' revision
        library.atomic(name="first")(lambda db, key: None)(db, "A")

    def copy_a_late_entry(db):
        with outside(), engine.begin() as other:
            write(other, "late")
        # Unlike a write, this reads from the snapshot.
        library.execute(db, "SELECT MAX(entry) INTO @seen FROM ledger")
        library.execute(db, "INSERT INTO ledger (entry) VALUES (@seen)")

    with library.transaction() as db:
        debit(db, "A", copy_a_late_entry)
    assert entries(engine) == ["A", "late", "late"]


@on_postgresql
def test_a_tenant_never_gets_anothers_result(library, debit, engine):
    onceward.migrate(engine)
    with engine.begin() as db:
        db.execute(sa.text("""CREATE SCHEMA north; CREATE SCHEMA "so'uth%" """))

    def as_tenant(path, key="A", then=None):
        with library.transaction() as db:
            library.execute(db, f"SET LOCAL search_path = {path}")
            return debit(db, key, then)

    assert as_tenant("north, public") == as_tenant("north, public")
    for other in ("public", """"so'uth%", public"""):
        with pytest.raises(onceward.KeyReused, match="another schema"):
            as_tenant(other)
    leaves = as_tenant(
        "public", "B", lambda db: library.execute(db, "SET LOCAL search_path = north")
    )
    assert (as_tenant("public", "B"), entries(engine)) == (leaves, ["A", "B"])
