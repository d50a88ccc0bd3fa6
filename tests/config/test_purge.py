"""Erasing a version from the center and from the nodes."""

import base64
import contextlib
import json
import os
import sqlite3
import zlib

import pytest
import sqlalchemy as sa

from onceward.config import bundle
from tests.support.edge import files_in
from tests.support.waiting import until

pytestmark = pytest.mark.thorough("mysql", "pull")
SECRET = base64.b64encode(os.urandom(300)).decode()
V1, V3 = {"app.conf": "same"}, {"app.conf": "same", "new": "3"}
LEAK = V1 | {"secret.env": SECRET}


def purge(edge, version, **options):
    return edge.config("purge", "app", version, "--yes", **options)


def test_a_purged_version_is_gone_and_no_rollback_brings_it_back(bare_edge, engine, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    edge.publish(V1)
    edge.publish(LEAK)
    held = {"since_version": 2, "hash": edge.status()["hash"]}
    assert "nodes are due version 2" in purge(edge, 2, code=1)
    edge.publish(V3)
    assert edge.http("GET", "/config", **held).json()["base"]
    assert "Aborted" in edge.config("purge", "app", 2, code=1)
    assert SECRET in edge.config("diff", "app")
    assert purge(edge, 2).splitlines() == [
        *("Purged version 2 of app.", "Erased: secret.env", "Still in versions 1, 3: app.conf")
    ]
    with engine.connect() as db:
        stored = set(db.scalars(sa.text("SELECT hash FROM onceward_config_blobs")))
    assert stored.isdisjoint([bundle.sha256(SECRET.encode()), held["hash"]])
    assert "nothing left" in purge(edge, 2)
    assert "no version 9" in purge(edge, 9, code=1)
    for words in (("rollback", "app", 2), ("diff", "app", 2, 3), ("diff", "app", 1, 2)):
        assert "was purged" in edge.config(*words, code=1)
    assert "+++ 3/new" in edge.config("diff", "app")
    update = edge.http("GET", "/config", node="n", **held).json()
    assert (update["base"], sorted(update["files"])) == ("", sorted(V3))
    assert "a copy of version 1" in edge.config("rollback", "app")
    assert (edge.events(), edge.config("history", "app").count("purged")) == (["purged"], 1)


def test_a_copy_is_named_and_is_no_default_for_a_rollback(edge):
    for files in (V1, LEAK, V3):
        edge.publish(files)
    edge.config("rollback", "app")
    edge.publish(V3)
    shared = json.loads(edge.config("purge", "app", 2, "--yes", "--json"))["shared"]
    assert {"paths": ["secret.env"], "versions": [4]} in shared
    assert "version 4, which has the files of the purged" in edge.config("rollback", "app", code=1)
    assert SECRET in edge.config("diff", "app", 0, 4)
    purge(edge, 4)
    assert "a copy of version 1" in edge.config("rollback", "app")
    purge(edge, 1)
    edge.http("GET", "/config", node="n", hash="", heartbeat=300)
    edge.publish(V3, "--canary", 100)
    assert "a copy of version 6" in edge.config("rollback", "app")  # which most nodes run anyway


def test_taking_a_regions_version_back_brings_no_purged_files_back(edge):
    for files in (LEAK, V1, LEAK, V3):
        edge.publish(files, "--where", "region=eu")
    purge(edge, 1)
    assert "version 3, which has the files of the purged" in edge.config("rollback", "app", code=1)
    purge(edge, 4)
    assert [due["version"] for due in edge.status()["due"]] == [3]


def test_a_version_that_some_node_is_due_or_would_go_back_to_is_refused(edge):
    edge.publish(V1)
    edge.publish(LEAK, "--where", "region=eu")
    edge.publish(V3, "--where", "region=us")
    edge.http("GET", "/config", node="n", hash="", labels="region=eu", heartbeat=300)
    edge.publish({"fix": ""}, "--where", "region=eu", "--canary", 100)
    for version in (1, 2, 4):
        assert f"are due version {version}" in purge(edge, version, code=1)
    purge(edge, 3)
    assert edge.http("GET", "/config", labels="region=us").json()["version"] == 1


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_no_trace_stays_in_sqlites_files(bare_edge, journal):
    edge, packed = bare_edge, zlib.compress(SECRET.encode(), 1)[20:60]

    def is_on_disk():
        return any(packed in file.read_bytes() for file in edge.folder.glob("center.db*"))

    with contextlib.closing(sqlite3.connect(edge.database)) as db:
        db.execute(f"PRAGMA journal_mode = {journal}")
    edge.start_center(prepare=as_sqlite_is_built_by_default)
    edge.publish(LEAK)
    edge.publish(V3)
    assert is_on_disk()
    purge(edge, 1)
    assert not is_on_disk()


def as_sqlite_is_built_by_default():
    sa.event.listen(sa.Engine, "connect", lambda db, _: db.execute("PRAGMA secure_delete = OFF"))


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_nodes_delete_their_old_copies_even_one_that_was_away(edge, mode):
    def has_secret(agent):
        for parent, _, names in os.walk(agent.dir):
            for name in names:
                with contextlib.suppress(OSError), open(os.path.join(parent, name), "rb") as file:
                    data = file.read()
                    if SECRET.encode() in data or base64.b64encode(SECRET.encode()) in data:
                        return True
        return False

    here, away = (edge.agent(node, "--mode", mode) for node in ("here", "away"))
    edge.publish(LEAK)
    edge.settle(here=("applied", 1), away=("applied", 1))
    away.stop()
    edge.publish(V3)
    edge.settle(here=("applied", 2))
    assert has_secret(here)
    assert "Still on the nodes that run it: away" in purge(edge, 1)
    away.start()
    edge.settle(away=("applied", 2))
    until(lambda: not (has_secret(here) or has_secret(away)))
    assert files_in(here.dir) == files_in(away.dir) == V3
