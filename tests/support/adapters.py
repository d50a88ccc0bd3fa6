"""Each library that can be a `db`, behind one blocking face, so that one test serves them all."""

import asyncio
import contextlib
import functools
import inspect
import json

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import sqlalchemy as sa
from django import db as django_db
from django.db import transaction
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

import onceward
from onceward import aio, messaging, versions
from tests.shops.djangoshop import harness
from tests.support import stores


class RolledBack(Exception):
    """Raise it inside `transaction()` to roll back."""


class Library:
    is_async = is_plain = False
    integrity_error = sa.exc.IntegrityError

    def __init__(self, url, stack):
        self.url, self.stack = url, stack
        self._runner = stack.enter_context(asyncio.Runner()) if self.is_async else None
        self.db = self.connect()

    def wait(self, answer):
        if not inspect.isawaitable(answer):
            return answer

        async def awaited():
            return await answer

        return await_only(answer) if in_greenlet() else self._runner.run(awaited())

    @contextlib.contextmanager
    def transaction(self, db=None):
        db = db or self.db
        with contextlib.suppress(RolledBack):
            try:
                yield db
            except BaseException:
                self.wait(db.rollback())
                raise
            self.wait(db.commit())

    def execute(self, db, sql):
        return self.wait(db.execute(sa.text(sql)))

    def write(self, db, entry):
        self.execute(db, f"INSERT INTO ledger (entry) VALUES ('{entry}')")

    def commit(self, db):
        self.wait(db.commit())

    def decorated(self, decorator, function):
        """Apply a decorator to the function or its async twin, and give a blocking callable."""
        if not self.is_async:
            return decorator(function)

        @functools.wraps(function)
        async def twin(*args, **kwargs):
            return await greenlet_spawn(function, *args, **kwargs)

        wrapped = decorator(twin)
        return lambda *args, **kwargs: self.wait(wrapped(*args, **kwargs))

    def atomic(self, **options):
        return functools.partial(self.decorated, onceward.atomic(key="key", **options))

    def helper(self, name):
        """Give `send`, `cancel` or one of the versions helpers as a blocking callable."""
        home = aio if self.is_async else messaging if name in ("send", "cancel") else versions
        return lambda *args, **kwargs: self.wait(getattr(home, name)(*args, **kwargs))

    def closing(self, db):
        self.stack.callback(lambda: self.wait(db.close()))
        return db


class SqlAlchemySession(Library):
    def connect(self):
        self.stack.callback((engine := sa.create_engine(stores.with_driver(self.url))).dispose)
        return self.closing(Session(engine))


class SqlAlchemyOnPsycopg2(Library):
    def connect(self):
        self.stack.callback(
            (engine := sa.create_engine(self.url.replace(":", "+psycopg2:", 1))).dispose
        )
        return self.closing(engine.connect())


class SqlAlchemyOnAsyncpg(Library):
    is_async = True

    def connect(self):
        engine = create_async_engine(self.url.replace(":", "+asyncpg:", 1))
        self.stack.callback(lambda: self.wait(engine.dispose()))
        return self.closing(AsyncSession(engine))


class Django(Library):
    integrity_error = django_db.IntegrityError

    def connect(self):
        if hasattr(self, "db"):
            return self.closing(django_db.connections.create_connection("default"))
        self.stack.enter_context(harness.database(self.url))
        return django_db.connection

    @contextlib.contextmanager
    def transaction(self, db=None):
        with contextlib.suppress(RolledBack), transaction.atomic():
            yield self.db

    def execute(self, db, sql):
        with db.cursor() as cursor:
            cursor.execute(sql)


class Psycopg(Library):
    is_plain = True
    integrity_error = psycopg.IntegrityError

    def connect(self):
        options = {"row_factory": psycopg.rows.dict_row, "cursor_factory": psycopg.RawCursor}
        return self.closing(psycopg.connect(self.url, **options))

    def execute(self, db, sql):
        return self.wait(db.execute(sql))


class PsycopgInAutocommit(Psycopg):
    def connect(self):
        return self.closing(psycopg.connect(self.url, autocommit=True))

    @contextlib.contextmanager
    def transaction(self, db=None):
        with contextlib.suppress(RolledBack), (db or self.db).transaction():
            yield db or self.db


class AsyncPsycopg(Psycopg):
    is_async = True

    def connect(self):
        connecting = psycopg.AsyncConnection.connect(self.url, row_factory=psycopg.rows.dict_row)
        return self.closing(self.wait(connecting))


class Psycopg2(Library):
    is_plain = True
    integrity_error = psycopg2.IntegrityError

    def connect(self):
        return self.closing(
            psycopg2.connect(self.url, cursor_factory=psycopg2.extras.RealDictCursor)
        )

    def execute(self, db, sql):
        with db.cursor() as cursor:
            cursor.execute(sql)


class Asyncpg(Library):
    is_async = is_plain = True
    integrity_error = asyncpg.IntegrityConstraintViolationError

    def connect(self):
        return self.closing(self.wait(asyncpg.connect(self.url)))

    @contextlib.contextmanager
    def transaction(self, db=None):
        self.wait((block := (db or self.db).transaction()).start())
        with contextlib.suppress(RolledBack):
            try:
                yield db or self.db
            except BaseException:
                self.wait(block.rollback())
                raise
            self.wait(block.commit())

    def execute(self, db, sql):
        return self.wait(db.execute(sql))

    def commit(self, db):
        self.execute(db, "COMMIT")


class AsyncpgPoolWithJsonCodec(Asyncpg):
    def connect(self):
        async def acquire():
            pool = self.closing(await asyncpg.create_pool(self.url, min_size=1, max_size=1))
            db = await pool.acquire()
            self.stack.callback(lambda: self.wait(pool.release(db)))
            await db.set_type_codec(
                "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
            )
            return db

        return self.wait(acquire())


ALL = [
    *((kind, store) for kind in (SqlAlchemySession, Django) for store in stores.SQL),
    *((kind, "postgresql") for kind in (SqlAlchemyOnPsycopg2, SqlAlchemyOnAsyncpg)),
    *((kind, "postgresql") for kind in (Psycopg, PsycopgInAutocommit, AsyncPsycopg, Psycopg2)),
    *((kind, "postgresql") for kind in (Asyncpg, AsyncpgPoolWithJsonCodec)),
]
