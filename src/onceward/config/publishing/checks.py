"""Checks that JSON, YAML and TOML files parse.

An error must not quote the file, so of the parsers' own messages only JSON's are passed on.
"""

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from onceward.config.bundle import Files
from onceward.errors import InvalidConfig

_MAX_YAML_DEPTH = 200
_MAX_LISTED_ERRORS = 10
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# JSON and Java tools escape an emoji as a surrogate pair, which libyaml refuses.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOML_LINE = re.compile(r"\(at line (\d+), column \d+\)\Z")


class _ParseError(Exception):
    def __init__(self, line: int | None, what: str) -> None:
        super().__init__(f"{f', line {line}' if line else ''}: {what}")


def check(files: Files, origins: Mapping[str, Path]) -> None:
    errors = []
    for path, data in files.items():
        name = PurePosixPath(path)
        # macOS keeps a file's attributes beside it as ._NAME, which is binary.
        if (parse := _PARSERS.get(name.suffix.lower())) and not name.name.startswith("._"):
            try:
                parse(_text_of(data))
            except RecursionError:
                errors.append(f"{origins[path]}: it is nested too deeply")
            except _ParseError as error:
                errors.append(f"{origins[path]}{error}{_hint_for(data)}")
    if errors:
        more = [f"and {len(errors) - _MAX_LISTED_ERRORS} more"] * (len(errors) > _MAX_LISTED_ERRORS)
        listed = "; ".join(errors[:_MAX_LISTED_ERRORS] + more)
        raise InvalidConfig(f"{listed}. Nothing was published; --no-check skips this check")


def _hint_for(data: bytes) -> str:
    """Return a hint about a likely cause that an editor does not show, or empty text."""
    if (at := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        return ", and line {} has a no-break space".format(data.count(b"\n", 0, at) + 1)
    return ", and its lines end in a bare CR" if b"\r" in data and b"\n" not in data else ""


def _text_of(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise _ParseError(line, "it is not Unicode text, so save it as UTF-8") from None


def _json(text: str) -> None:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at").lower() if text.strip() else "it is empty"
        raise _ParseError(error.lineno, f"it is not valid JSON ({what})") from None


def _toml(text: str) -> None:
    try:
        tomllib.loads(text)
    except ValueError as error:
        at = _TOML_LINE.search(str(error))
        raise _ParseError(int(at[1]) if at else _last_line(text), "it is not valid TOML") from None


def _yaml(text: str) -> None:
    """Parse to events only, so that no tag is refused or run, and no alias is expanded."""
    anchors, depth = set(), 0
    try:
        for event in yaml.parse(_SURROGATE.sub(r"\\u00", text), _YAML_LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_YAML_DEPTH:
                raise RecursionError
            if isinstance(event, yaml.AliasEvent) and event.anchor not in anchors:
                raise _ParseError(_line_at(event.start_mark), "this YAML alias has no anchor")
            anchors.add(getattr(event, "anchor", None))
    except yaml.MarkedYAMLError as error:
        found, began = _line_at(error.problem_mark), _line_at(error.context_mark)
        line = min(found or 1, _last_line(text))
        since = f", in what begins at line {began}" if began and began < line else ""
        raise _ParseError(line, f"it is not valid YAML{since}") from None
    except (yaml.YAMLError, ValueError):
        forbidden = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line_of = forbidden and text.count("\n", 0, forbidden.start()) + 1
        raise _ParseError(line_of, "YAML does not allow a character there") from None


def _line_at(mark: Any) -> int:
    return mark.line + 1 if mark else 0


def _last_line(text: str) -> int:
    return text.rstrip().count("\n") + 1


_PARSERS: dict[str, Callable[[str], None]] = {
    ".json": _json,
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
}
