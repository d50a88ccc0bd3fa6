"""The outbox as a broker, written by a program that is not onceward."""

import sqlalchemy as sa

from tests.support.bus import faults, on, received


@on("sqlite", "postgresql", "mysql")
def test_another_language_can_insert_into_the_outbox(bus):
    row = "INSERT INTO onceward_outbox (topic, id, partition_key, headers, body) "
    row += "VALUES (:t, '{}', 'k', '{}', 'x')"
    with bus.engine.begin() as db:
        for id_, headers in (("A", '{"h": "1"}'), ("B", "[")):
            db.execute(sa.text(row.format(id_, headers)), {"t": bus.topic})
    assert (received(bus), faults(bus)) == (
        [("A", "k", b"x", {"h": "1"})],
        ["its headers are not a JSON object"],
    )
