"""A project's own Alembic, with the env.py that it was given, beside onceward's tables."""

import subprocess
import sys

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import onceward
from tests.support.stores import LEDGER, only

NO_PLUGIN = ["alembic.autogenerate.*", "~alembic.autogenerate.onceward"]
FLASK_APP = """
from flask import Flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = {url!r}
db = SQLAlchemy(app)
db.Table("orders", db.Column("id", db.Integer, primary_key=True))
Migrate(app, db)
"""


def proposals(engine, metadata=LEDGER.metadata, **options):
    with engine.connect() as db:
        changes = compare_metadata(MigrationContext.configure(db, opts=options), metadata)
    return {(kind, item.name) for kind, item in changes}


def test_only_the_projects_own_tables_are_compared(engine):
    onceward.migrate(engine)
    assert proposals(engine) == set()

    metadata = sa.MetaData()
    notes = sa.Table("onceward_notes", metadata, sa.Column("id", sa.Integer, primary_key=True))
    assert proposals(engine, metadata) == {("add_table", notes.name), ("remove_table", "ledger")}
    notes.create(engine)
    assert proposals(engine, metadata) == {("remove_table", "ledger")}
    assert proposals(engine, metadata, include_object=lambda *_: False) == set()


@only("postgresql")
def test_our_tables_in_another_schema_are_left_alone(engine):
    with engine.begin() as db:
        db.execute(sa.schema.CreateSchema("north"))
    onceward.migrate(engine.execution_options(schema_translate_map={None: "north"}))
    options = {"include_schemas": True}
    assert proposals(engine, **options, autogenerate_plugins=NO_PLUGIN)
    assert proposals(engine, **options) == set()


def test_include_name_does_the_same_without_the_plugin(engine):
    onceward.migrate(engine)
    assert ("remove_table", "onceward_version") in proposals(engine, autogenerate_plugins=NO_PLUGIN)
    for options in ({}, {"autogenerate_plugins": NO_PLUGIN}):
        assert proposals(engine, include_name=onceward.include_name, **options) == set()


def run(folder, *words):
    ran = subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def test_alembic_check_passes_in_a_project_that_never_imports_onceward(tmp_path, new_store):
    onceward.migrate(url := new_store("sqlite"))
    run(tmp_path, "alembic", "init", "migrations")
    for name, placeholder, value in [
        ("alembic.ini", "driver://user:pass@localhost/dbname", url),
        ("migrations/env.py", "= None", "= __import__('sqlalchemy').MetaData()"),
    ]:
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(placeholder, value))
    said = run(tmp_path, "alembic", "check")
    assert "No new upgrade operations" in said
    assert "removed" not in said


def test_flask_migrate_writes_only_the_projects_tables(tmp_path, new_store):
    onceward.migrate(url := new_store("sqlite"))
    (tmp_path / "app.py").write_text(FLASK_APP.format(url=url))
    run(tmp_path, "flask", "db", "init")
    run(tmp_path, "flask", "db", "migrate")
    (revision,) = (path.read_text() for path in tmp_path.glob("migrations/versions/*.py"))
    assert "create_table('orders'" in revision
    assert "onceward" not in revision
