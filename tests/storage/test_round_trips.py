"""How many round trips a guard adds to a one-row debit."""

from benchmarks import round_trips
from onceward.coordination import Stock
from onceward.messaging import Producer
from tests.support.servers import MariaDb
from tests.support.stores import only


@only("postgresql", "mysql")
def test_a_guard_adds_few_round_trips(sql_store):
    counts = list(round_trips.count(sql_store))
    assert all(unguarded >= 2 for _, unguarded, _, _ in counts)
    # Oracle's MySQL cannot shorten one statement's lock wait, so that is set before and after it,
    # under a named lock.
    more = 3 if sql_store.startswith("mysql") and MariaDb.is_oracles else 0
    assert [case for case in counts if case[2] - case[1] > case[3] + more] == []


@only("postgresql", "mysql")
def test_a_lone_statement_takes_one_round_trip(sql_store, relayed):
    relay, url = relayed(sql_store)
    with Producer(url) as producer:
        for call in (lambda: producer.send("paid", {}), Stock(url, "sku").available):
            for _ in range(10):  # so that the statement is prepared
                call()
            before = sum(relay.round_trips)
            for _ in range(20):
                call()
            assert (sum(relay.round_trips) - before) // 20 == 1
