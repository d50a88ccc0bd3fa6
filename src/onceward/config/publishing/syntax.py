"""Parses JSON, YAML and TOML, to find the first mistake, its line and its cause.

A file may be secret, and the parsers' messages quote it. So each cause is put in our own words.
"""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

_MAX_DEPTH = 200
_TOO_DEEP = "it is nested too deeply"
_BAD_ESCAPE = "a backslash starts no known escape, so double it"
_OPEN_STRING = "a string is not closed, or holds a control character"
_ENDS_EARLY = "it ends too soon, with a bracket or a quote still open"
# Here and below, the end is optional, so that an unclosed string or comment is scanned only once.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'


class Mistake(Exception):
    """The first mistake in a file. Its line is 0 if it has none."""

    def __init__(self, line: int, what: str) -> None:
        super().__init__(f"{f', line {line}' if line else ''}: {what}")
        self.line, self.what = line, what


class Repeated(Mistake):
    """A key is repeated."""


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _last_line(text: str) -> int:
    return line_of(text, len(text.rstrip()))


def _cause_of(message: str, causes: Mapping[str, str]) -> str | None:
    return next((cause for part, cause in causes.items() if re.search(part, message)), None)


def _invalid(line: int, language: str, cause: str | None, began: int = 0) -> Mistake:
    since = f", in what begins at line {began}" if 0 < began < line else ""
    return Mistake(line, f"it is not valid {language}{since}{f' ({cause})' if cause else ''}")


def _repeated(line: int, first: int = 0) -> Mistake:
    return Repeated(line, f"a key is repeated{f', from line {first}' if 0 < first < line else ''}")


_JSON_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*(?s:.*?)\*/|(/\*(?s:.*))")
_JSON_LAST_COMMA = re.compile(rf"({_STRING}|[\[{{,:]\s*,)|,(?=\s*[\]}}])")
_JSON_KEY_OR_BRACE = re.compile(rf"({_STRING})(\s*:)?|[{{}}]")
_JSON_COMMENT_KEY = "//"  # npm's convention, which a file may use many times
_JSON_CAUSES_BY_TEXT = {
    r"\A/[/*]|\A#": "it has a comment, which plain JSON does not allow",
    r"\A['\u2018\u2019\u201c\u201d]": "a string needs straight double quotes",
    r"\A(True|False|None)": "true, false and null are spelled so",
}
_JSON_CAUSES = {
    "Unterminated": _OPEN_STRING,
    "Extra data": "more follows the end of its value",
    "',' delimiter": "a comma or a closing bracket is missing",
    "':' delimiter": "a colon is missing",
    "property name": "a key in double quotes is missing",
    "Expecting value": "a value is missing, or lacks its quotes",
}


class _RepeatedKey(Exception):
    """Stops the JSON parser, which does not tell its hooks where it is."""


def check_json(text: str, language: str = "JSON") -> None:
    try:
        json.loads(text, parse_int=len, parse_float=len, object_pairs_hook=_check_json_keys)
    except RecursionError:
        raise Mistake(0, _TOO_DEEP) from None
    except _RepeatedKey:
        raise _repeated_json_key(text) from None
    except json.JSONDecodeError as error:
        position, cause = _json_cause(text, error, language)
        raise _invalid(line_of(text, position), language, cause) from None


def check_jsonc(text: str) -> None:
    """Check JSON that may have comments and trailing commas, or nothing but comments."""
    text = _JSON_COMMENT.sub(lambda at: at[1] or at[2] or " " + "\n" * at[0].count("\n"), text)
    if text.strip():
        check_json(_JSON_LAST_COMMA.sub(lambda at: at[1] or " ", text), "JSONC")


def _check_json_keys(pairs: list[tuple[str, object]]) -> None:
    keys = [key for key, _ in pairs if key != _JSON_COMMENT_KEY]
    if len(set(keys)) < len(keys):
        raise _RepeatedKey


def _repeated_json_key(text: str) -> Mistake:
    """Find the first repeated key. The parser has accepted the text up to there."""
    objects: list[dict[str, int]] = []
    for token in _JSON_KEY_OR_BRACE.finditer(text):
        if token[0] == "{":
            objects.append({})
        elif token[0] == "}":
            objects.pop()
        elif token[2] and (key := json.loads(token[1])) != _JSON_COMMENT_KEY:
            if key in objects[-1]:
                return _repeated(line_of(text, token.start()), line_of(text, objects[-1][key]))
            objects[-1][key] = token.start()
    return _repeated(0)


def _json_cause(text: str, error: json.JSONDecodeError, language: str) -> tuple[int, str | None]:
    before, after = text[: error.pos].rstrip(), text[error.pos :].strip()
    if not after:
        return len(before), _ENDS_EARLY if before else "it is empty"
    if "escape" in error.msg:
        return error.pos, _BAD_ESCAPE
    if language == "JSONC" and after.startswith(("/*", "#")):
        return error.pos, "a comment starts with //, or stands between /* and */"
    if "control" in error.msg:
        return error.pos, _OPEN_STRING
    is_trailing = "trailing comma" in error.msg or (before.endswith(",") and after[0] in "]}")
    if language == "JSON" and is_trailing:
        # From Python 3.13 on, the position is that of the comma.
        comma = text.rindex(",", 0, error.pos + 1)
        return comma, "it has a trailing comma, which plain JSON does not allow"
    by_text = _cause_of(after[:5], _JSON_CAUSES_BY_TEXT)
    return error.pos, by_text or _cause_of(error.msg, _JSON_CAUSES)


_TOML_TOKEN = re.compile(
    rf'"""[^"\\]*(?:(?:\\(?s:.)|"(?!""))[^"\\]*)*"{{0,5}}|{_STRING}'
    r"|'''(?s:.*?)(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*|[\[\]{}\n]"
)
_TOML_PLACE = re.compile(r"\(at line (\d+), column \d+\)\Z")
_TOML_CAUSES = {
    "^Unescaped|^Invalid hex|^Escaped": _BAD_ESCAPE,
    "^Illegal character|^Unterminated|^Expected [\"']+ ": _OPEN_STRING,
    "^Found invalid character": "a string is not closed, or a line holds a control character",
    "^Invalid value": "a value is missing, or lacks its quotes",
    "^Invalid date": "there is no such date",
    "^Expected '='": "a key has no = after it",
    "^Expected ']": "a table's name is not closed",
    "^Expected newline": "more follows the end of a value, which may lack its quotes",
    "^Unclosed": "a comma or a closing bracket is missing",
    "^Invalid statement": "a line is neither a key, a table nor a # comment",
    "^Invalid initial": "a key is missing, or an inline table ends in a comma or a line break",
}


def check_toml(text: str) -> None:
    # The parser's time and memory grow with the square of a dotted key's length.
    if any(line.count(".") > _MAX_DEPTH for line in text.split("\n")):
        bare = _TOML_TOKEN.sub(lambda at: "" if at[0][0] in "\"'" else ",", text)
        if any(part.count(".") > _MAX_DEPTH for part in bare.split(",")):
            raise Mistake(0, _TOO_DEEP)
    try:
        tomllib.loads(text)
    except RecursionError:
        raise Mistake(0, _TOO_DEEP) from None
    except ValueError as error:
        place = _TOML_PLACE.search(message := str(error))
        line = int(place[1]) if place else _last_line(text)
        began = _toml_statement_at(text, line)
        if message.startswith(("Cannot ", "Duplicate ")):
            raise _repeated(began if message.startswith("Cannot ") else line) from None
        cause = _cause_of(message, _TOML_CAUSES) if place or began == line else _ENDS_EARLY
        raise _invalid(line, "TOML", cause, began) from None


def _toml_statement_at(text: str, line: int) -> int:
    """Return the first line of the statement that includes this line."""
    began, at, depth = 1, 1, 0
    for found in _TOML_TOKEN.finditer(text):
        at += (token := found[0]).count("\n")
        if at > line:
            break
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "\n" and not depth:
            began = at
    return began


_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_YAML_RESOLVER: Any = yaml.resolver.Resolver()
_YAML_MERGE = "tag:yaml.org,2002:merge"
# JSON and Java tools escape an emoji as a surrogate pair, which libyaml refuses.
_SURROGATE = re.compile(r"\\u[dD](?=[89a-fA-F])")
# YAML allows Ruby's symbols in brackets, as in [:day, :month], but the parser does not.
_SYMBOL = re.compile(r"([\[{,]\s*|:\s+):(?=[^\W\d])")
_SYMBOL_COLON = "\N{RATIO}"  # what the parser gets in place of a symbol's colon
_YAML_CAUSES = {
    "escape|hexdecimal": _BAD_ESCAPE,
    "quoted scalar": "a quote is not closed",
    "mapping values": "the indentation is wrong, or a value with a colon lacks its quotes",
    "expected ':'": "a key has no colon and space after it",
    "any token|an alias|an anchor|a tag": "a value that starts with a symbol lacks its quotes",
    "a flow": "a comma or a closing bracket is missing",
    "a block (mapping|collection)": "the indentation is wrong, or more follows a closing quote",
    "a block node": "a value starts with a comma or a closing bracket",
    "block scalar": "text follows | or > on the same line",
    "a directive": "a line starts with %, but is no YAML directive",
    "sequence entries": "a list item does not start its line",
    "document start": "the indentation is wrong, or more follows the end of the document",
}


@dataclass
class _YamlMapping:
    lines: dict[tuple[str, str], int] = field(default_factory=dict)
    """The line of each key so far, by its tag and text."""
    is_at_key: bool = False


def check_yaml(text: str) -> None:
    try:
        _check_yaml_events(_SYMBOL.sub(rf"\1{_SYMBOL_COLON}", _SURROGATE.sub(r"\\ue", text)))
    except yaml.MarkedYAMLError as error:
        line = min(_line_at(error.problem_mark) or 1, _last_line(text))
        began = _line_at(error.context_mark)
        cause = _cause_of(f"{error.context} {error.problem}", _YAML_CAUSES)
        if "expected ':'" in str(error.problem):  # it is noticed only at the next token
            line = min(began or line, line)
        allows_tabs = re.search("a flow|quoted", str(error.context))
        if not allows_tabs and re.match(r"[ -]*\t", text.split("\n", line)[line - 1]):
            cause = "it is indented with a tab, where YAML needs spaces"
        raise _invalid(line, "YAML", cause, began) from None
    except (yaml.YAMLError, ValueError):
        forbidden = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = line_of(text, forbidden.start()) if forbidden else 0
        raise Mistake(line, "YAML does not allow a character there") from None


def _check_yaml_events(text: str) -> None:
    """Parse to events only, so that no tag is refused or run, and no alias is expanded."""
    anchors: dict[str | None, Any] = {}
    parents: list[_YamlMapping | None] = []
    for event in yaml.parse(text, _YAML_LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            parents.pop()
        if not isinstance(event, yaml.NodeEvent):
            continue
        line = _line_at(event.start_mark)
        if not isinstance(event, yaml.AliasEvent):
            anchors[event.anchor] = event
        elif event.anchor not in anchors:
            raise Mistake(line, "this YAML alias has no anchor, or a value lacks its quotes")
        if parents and (mapping := parents[-1]):
            mapping.is_at_key = not mapping.is_at_key
            if mapping.is_at_key and (key := _yaml_key(anchors[event.anchor])):
                if key in mapping.lines:
                    raise _repeated(line, mapping.lines[key])
                mapping.lines[key] = line
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append(_YamlMapping() if isinstance(event, yaml.MappingStartEvent) else None)
            if len(parents) > _MAX_DEPTH:
                raise Mistake(0, _TOO_DEEP)


def _yaml_key(event: Any) -> tuple[str, str] | None:
    """Return what two equal keys share, or None for a key that may be repeated.

    Those are a merge key, a collection, and an expression of Azure Pipelines such as ${{ else }}.
    """
    if not isinstance(event, yaml.ScalarEvent) or event.value.startswith("${{"):
        return None
    tag = event.tag or _YAML_RESOLVER.resolve(yaml.ScalarNode, event.value, event.implicit)
    return None if tag == _YAML_MERGE else (tag, event.value.replace(_SYMBOL_COLON, ":"))


def _line_at(mark: Any) -> int:
    return mark.line + 1 if mark else 0
