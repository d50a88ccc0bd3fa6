"""A short drill, and the checker's own tests."""

import ast
import json
import sys
from pathlib import Path

import pytest

from drill import checker, faults
from drill.run import run


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "kafka"])
@pytest.mark.thorough("rabbitmq", "kafka")
def test_a_short_drill(server, tmp_path, broker):
    server("postgresql"), server(broker)  # which skips this where they are not installed
    result = run(tmp_path, orders=300, kills=6, broker=broker)
    assert result.violations == []
    assert (result.facts["acknowledged"] >= 294, result.facts["deaths by kill -9"] >= 5) == (
        True,
        True,
    )
    assert result.facts["dead letters with orders behind them"] > 0


@pytest.mark.parametrize("guard", ["none", "classic"])
@pytest.mark.thorough
def test_without_onceward_the_checker_finds_double_effects(server, tmp_path, guard):
    server("postgresql"), server("redis")
    found = run(tmp_path, orders=400, kills=30, guard=guard, broker="redis").violations
    doubled = {what.split()[-1] for kind, what in found if kind == "doubled"}
    assert (doubled, "money" in dict(found)) == (set(checker.STAGES), True)


def books():
    order = {"order_id": "O-0", "account": 1, "cents": 5}
    early = [order | {"order_id": f"O-{n}", "id": n, "charge": n} for n in (1, 2)]
    answered = [each | {"receipt": each.get("id", 7), "insisted": True} for each in (order, *early)]
    return {
        "plan": [{"orders": 3}],
        "history": [*answered, order | {"order_id": "gave up", "receipt": None, "insisted": False}],
        "opening": [{"id": 1, "balance": 100, "version": 1}],
        "accounts": [{"id": 1, "balance": 85, "version": 4}],
        "debits": [order | {"id": 7}, *early],
        "charges": [order | {"charge": 3}, *early],
        "settlements": [order | {"id": 3, "charge": 3}, *early],
        "dead-letters": [{"unknown_order": "O-0"}, {"unknown_order": None}],
        "unknowns": [{"key": "O-0"}],
    }


@pytest.mark.parametrize(
    ("book", "change", "kinds"),
    [
        ("debits", lambda rows: rows, set()),
        ("debits", lambda rows: rows * 2, {"doubled"}),
        ("charges", lambda rows: rows * 2, {"doubled", "money"}),
        ("settlements", lambda rows: rows * 2, {"doubled"}),
        ("settlements", lambda rows: [], {"lost"}),
        (
            "settlements",
            lambda rows: [*rows, rows[0] | {"order_id": "gave up"}],
            {"lost", "altered"},
        ),
        ("settlements", lambda rows: [*rows, rows[0] | {"order_id": "B"}], {"invented"}),
        ("settlements", lambda rows: [rows[0] | {"cents": 6}, *rows[1:]], {"altered"}),
        ("debits", lambda rows: [rows[0] | {"id": 8}, *rows[1:]], {"altered"}),
        ("settlements", lambda rows: [rows[0] | {"account": 2}, *rows[1:]], {"altered"}),
        ("settlements", lambda rows: [rows[0], rows[1] | {"id": 9}, rows[2]], {"reordered"}),
        ("settlements", lambda rows: [rows[0] | {"id": 0}, *rows[1:]], {"reordered"}),
        ("plan", lambda rows: [{"orders": 4}], {"unplaced"}),
        ("history", lambda rows: [row | {"insisted": True} for row in rows], {"refused"}),
        ("accounts", lambda rows: [rows[0] | {"version": 5}], {"money"}),
        ("unknowns", lambda rows: [], {"unlisted"}),
    ],
)
def test_the_checker_finds_what_is_wrong_with_the_books(tmp_path, book, change, kinds):
    for name, rows in books().items():
        lines = map(json.dumps, change(rows) if name == book else rows)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    assert {kind for kind, _ in checker.violations(tmp_path)} == kinds


def test_the_checker_uses_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(checker.__file__).read_text())))
    used = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    used |= {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    assert used <= sys.stdlib_module_names


def test_a_seed_gives_one_schedule():
    assert faults.schedule(1, 1000, 9) == faults.schedule(1, 1000, 9) != faults.schedule(2, 1000, 9)
