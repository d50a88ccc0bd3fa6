"""The decorators beside AWS Lambda Powertools on Redis, and dbos on PostgreSQL: calls a second."""

import contextlib
import time
import uuid
import warnings

import sqlalchemy as sa
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer
from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
from sqlalchemy.orm import Session

from benchmarks.debits import ACCOUNTS, debit
from benchmarks.figures import Figure
from benchmarks.harness import Samples
from onceward import atomic, idempotent
from tests.support.servers import Postgres, Redis

TITLE = "The decorators, calls a second"
ROUNDS, CALLS = 7, 400


def charge(order):
    return {"charge": "ch_0001", "cents": order["cents"]}


def on_redis(stack):
    server = stack.enter_context(Redis())
    warnings.filterwarnings("ignore", "Couldn't determine the remaining time")  # outside Lambda
    config = IdempotencyConfig(event_key_jmespath="id", payload_validation_jmespath="cents")
    layer = CachePersistenceLayer(host="127.0.0.1", port=server.port, ssl=False)
    theirs = idempotent_function(
        charge, data_keyword_argument="order", persistence_store=layer, config=config
    )
    ours = idempotent(server.url, key=lambda order: order["id"])(charge)
    return [lambda key, f=f: f(order={"id": key, "cents": 4200}) for f in (ours, theirs)]


def on_postgresql(stack):
    url = stack.enter_context(stack.enter_context(Postgres(durable=True)).empty())
    engine = sa.create_engine(url.replace("://", "+psycopg://"))
    ACCOUNTS.create(engine)
    with engine.begin() as db:
        db.execute(ACCOUNTS.insert().values(id=1, balance=0))
    guarded = atomic(key="order")(debit)

    def ours(key):
        with Session(engine) as db, db.begin():
            return guarded(db, key)

    DBOS(config={"name": "shop", "system_database_url": url, "log_level": "ERROR"})
    source = SQLAlchemyDatasource.create(url, engine=engine)

    @source.transaction(isolation_level="READ COMMITTED")
    def step(key):
        return debit(source.sql_session(), key)

    @DBOS.workflow()
    def workflow(key):
        return step(key)

    def theirs(key):
        with SetWorkflowID(key):
            return workflow(key)

    DBOS.launch()
    stack.callback(DBOS.destroy)
    return ours, theirs


def compare(contenders):
    samples = Samples()
    for _ in range(ROUNDS):
        for number, call in enumerate(contenders):
            keys, results = [str(uuid.uuid4()) for _ in range(CALLS)], []
            for kind in ("first calls", "replays"):
                began = time.perf_counter()
                results.append(list(map(call, keys)))
                samples.add(kind, number, value=CALLS / (time.perf_counter() - began))
            assert results[0] == results[1]
    for kind in ("first calls", "replays"):
        yield kind, samples.median(kind, 0), samples.median(kind, 1)


def figures():
    for name, peer, set_up in (
        ("@idempotent", "Powertools", on_redis),
        ("@atomic", "dbos", on_postgresql),
    ):
        with contextlib.ExitStack() as stack:
            for kind, ours, theirs in compare(set_up(stack)):
                yield Figure(f"`{name}`, {kind}", ours, peer, theirs)
