"""The center takes no statement for each config, file or node."""

import time

import pytest

from onceward.config.answers import Forget, Publish
from onceward.config.center import changes, history, replica, status
from onceward.config.center.report_writer import ReportWriter
from onceward.config.center.tables import CONFIGS, ConfigTables, now
from onceward.config.wire import Report

MANY = 200


@pytest.mark.parametrize(
    "kind", ["postgresql+psycopg2", pytest.param("mysql", marks=pytest.mark.thorough)]
)
async def test_round_trips_do_not_grow(new_store, relayed, kind):
    wire, url = relayed(new_store(kind))
    tables, costs = ConfigTables(url), {}
    writer, names = ReportWriter(tables), [f"c{number:03}" for number in range(MANY)]

    async def counted(what, work):
        before = sum(wire.round_trips)
        result = await work
        costs[what] = sum(wire.round_trips) - before
        return result

    def copy_config(db):
        row = db.execute(CONFIGS.select()).one()._asdict()
        db.execute(CONFIGS.insert(), [row | {"config": name} for name in names[1:]])

    await tables.open()
    writer.set_clock(await tables.write(now), time.monotonic(), time.monotonic())
    files = {name: name.encode() for name in names}
    await counted("publish", tables.write(changes.publish, "c000", Publish(files=files)))
    version = await counted("load", tables.read(history.load, "c000", 1))
    assert version.files == files
    await tables.write(copy_config)

    applied = Report(1, version.hash)
    for name in names:
        writer.enqueue((name, "applied"), applied, "push", "", writer.stamp(), 600)
        writer.enqueue(("c000", name), Report(), "push", "", writer.stamp(), 0)
    writer.enqueue(("c001", "behind"), Report(), "push", "", writer.stamp(), 600)
    writer.enqueue(("unpublished", "early"), Report(), "push", "", writer.stamp(), 600)
    await counted("reports", writer.save())

    summaries = await counted("list", tables.read(status.read_summaries))
    assert [each.name for each in summaries] == [*names, "unpublished"]
    for summary in (*summaries[:3], summaries[-1]):
        assert summary.counts == (await tables.read(status.read, summary.name)).counts
    seen = dict.fromkeys(names, "")
    _, changed = await counted("follow", tables.read(replica._read_changes, seen))
    assert [rollout.version for rollout in changed.values()] == [1] * MANY
    forgetting = tables.write(changes.forget, "c000", Forget(offline_for=0))
    assert await counted("forget", forgetting) == names
    assert {what: cost for what, cost in costs.items() if cost > 30} == {}
