"""Prints tables, fields and JSON on the terminal."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import typer

from onceward.keys.identity import readable

_MAX_COLUMN_WIDTH = 60


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_fields(fields: dict[str, Any], as_json: Sequence[str] = ("result",)) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        text = json.dumps(value, ensure_ascii=False) if name in as_json else value
        if text is not None:
            typer.echo(f"{name:<{width}}  {readable(str(text).encode())}")


def print_rows(
    head: Sequence[str],
    rows: Sequence[Sequence[str]],
    colour: Callable[[Sequence[str]], str | None] = lambda _: None,
) -> None:
    """Print a table with one uncut line for each row, so that it can be copied and searched."""
    widths = [
        min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(head, *rows, strict=True)
    ]
    for row in (head, *rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        typer.secho(line.rstrip(), fg=colour(row), bold=row is head)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def short_span(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds // 1:.0f}s"
