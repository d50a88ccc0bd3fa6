"""Decides which syntax a file must have, and whether a failure to parse is the file's fault."""

import fnmatch
import itertools
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from onceward.config.bundle import Files
from onceward.config.publishing import syntax
from onceward.config.publishing.syntax import Mistake
from onceward.errors import InvalidConfig

_Parser = Callable[[str], None]

_MAX_LISTED_ERRORS = 10
_PARSERS: dict[str, _Parser] = {
    ".json": syntax.check_json,
    ".jsonc": syntax.check_jsonc,
    ".toml": syntax.check_toml,
    ".yaml": syntax.check_yaml,
    ".yml": syntax.check_yaml,
}
# The programs that read these .json files allow comments. Each may also start with a dot.
_JSONC_NAMES = """
    tsconfig* *.tsconfig jsconfig* tslint tsdoc typedoc api-extractor* api-documenter
    eslintrc* oxlintrc oxfmtrc babelrc babel.config swcrc jshintrc mocharc markdownlint
    deno biome dprint turbo nx rush angular wrangler renovate renovaterc cspell cspell.config
    devcontainer devcontainer-feature language-configuration *color-theme *icon-theme
    appsettings* launchsettings *.runtimeconfig ocelot* omnisharp
    pyrightconfig coc-settings luarc keybindings
""".split()  # noqa: SIM905
_JSONC_NAME = re.compile(rf"\.?(?:{'|'.join(map(fnmatch.translate, _JSONC_NAMES))})")
_JSONC_FOLDER = re.compile(
    r"/(\.vscode(-server)?|\.devcontainer|\.cursor|\.zed|\.config/zed|(Code|VSCodium|Cursor)/User)"
    r"(/[^/]+){1,2}\Z"
)

# A Go comment, then Go's and Jinja's tags, ERB's, and those of envsubst and Maven. A tag's length
# is bounded, and it cannot hold the start of another of its kind, which keeps the search linear.
_TEMPLATE_TAG = re.compile(
    r"\{\{-? ?/\*(?:(?!\{\{-? ?/\*).){0,20000}?\*/ ?-?\}\}"
    r"|(?<!\$)\{([{%#])(?:(?!\{\1).){0,2000}?[}%#]\}|<%(?:(?!<%).){0,2000}?%>"
    r"|\$\{[^{}\n]+\}|@[\w.-]+@",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\$\{[^{}\n]+\}|\$[A-Z_][A-Z0-9_]*")
# ytt's directives are comments, and the branches of its `if` may repeat a key.
_YTT = re.compile(r"^[ \t-]*#@(?: |[\w-]+/)", re.MULTILINE)
_HALF_A_CHARACTER = re.compile(rb"[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2}")
_CONTROL_CHARACTER = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_PLACEHOLDER = "\U000f0000"
_CONFLICT_MARKERS = [
    re.compile(rf"^{marker}(?: |\r?$)", re.MULTILINE) for marker in ("<{7}", "={7}", ">{7}")
]
_CONFLICT = "it has a merge conflict marker"
_INVISIBLE = {
    "\N{NO-BREAK SPACE}": "a no-break space",
    "\N{IDEOGRAPHIC SPACE}": "a full-width space",
    "\N{ZERO WIDTH SPACE}": "a zero-width space",
    "\N{ZERO WIDTH NO-BREAK SPACE}": "a byte order mark",
}
_TEMPLATE, _NOT_UNICODE = "template", "not UTF-8"


def check(files: Files, origins: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Raise if a file has a mistake. Return the files that cannot be judged, by the reason."""
    errors: dict[Path, str] = {}
    unjudged: dict[str, list[Path]] = {}
    for path, data in files.items():
        origin = origins[path]
        try:
            if reason := _check_file(data, Path(os.path.abspath(origin))):
                unjudged.setdefault(reason, []).append(origin)
        except Mistake as mistake:
            errors[origin] = f"{origin}{mistake}"
    if errors:
        listed = list(errors.values())[:_MAX_LISTED_ERRORS]
        more = [f"and {len(errors) - len(listed)} more"] * (len(errors) > len(listed))
        example = shlex.quote(str(next(iter(errors)))) if len(errors) == 1 else "FILE"
        raise InvalidConfig(
            f"{'; '.join(listed + more)}. Nothing was published; "
            f"--no-check={example} skips the check of that file"
        )
    return unjudged


def _parser_for(file: Path) -> _Parser | None:
    if file.name.startswith("._"):  # macOS keeps a file's attributes there, in binary
        return None
    parse = _PARSERS.get(file.suffix.lower())
    allows_comments = _JSONC_NAME.match(file.stem.lower()) or _JSONC_FOLDER.search(file.as_posix())
    return syntax.check_jsonc if parse is syntax.check_json and allows_comments else parse


def _check_file(data: bytes, file: Path) -> str | None:
    """Raise the file's first mistake, or return the reason if it cannot be judged."""
    if not (parse := _parser_for(file)):
        return None
    if (text := _decoded(data, must_be_unicode=parse is syntax.check_toml)) is None:
        _check_merged(data.decode(errors="replace"))
        return _NOT_UNICODE
    _check_merged(text)
    if "{{" in text and _is_in_helm_templates(file):
        return _TEMPLATE
    if not (mistake := _mistake_in(text, parse)):
        return None
    if parse is syntax.check_yaml and isinstance(mistake, syntax.Repeated) and _YTT.search(text):
        return _TEMPLATE
    if parse is syntax.check_toml:  # Telegraf and Vector fill variables in before they parse
        remaining = _mistake_in(_without_tags(text, _VARIABLE), parse)
        if str(remaining) != str(mistake):
            return _TEMPLATE
    # If the mistake goes or changes once the tags are filled in, it was the tags that failed.
    if (filled := _without_tags(text)) != text:
        remaining = _mistake_in(filled, parse)
        if parse is syntax.check_yaml or file.parent.name == "templates":
            if str(remaining) != str(mistake):
                return _TEMPLATE
        elif not remaining and _TEMPLATE_TAG.search(_lines_of(text, mistake.line)[-1]):
            raise Mistake(mistake.line, "it has a template tag that was not filled in")
    raise _explained(mistake, text)


def _decoded(data: bytes, *, must_be_unicode: bool) -> str | None:
    """Return the text, or None if it is in a legacy encoding. Raise if the file is damaged."""
    if data.startswith(b"\x1f\x8b"):
        raise Mistake(0, "it is compressed with gzip")
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, errors="replace")
    if (position := text.find("\0")) >= 0:
        raise Mistake(
            syntax.line_of(text, position), "it has NUL bytes, so it is damaged or binary"
        )
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before, rest = error.object[: error.start], error.object[error.start :]
    line = before.decode(encoding, errors="replace").count("\n") + 1
    # In Latin-1, a last line that ends in an accented letter looks like half a character too.
    end = rest if before.isascii() else rest.rstrip()
    if _HALF_A_CHARACTER.fullmatch(end) if encoding.startswith("utf-8") else len(rest) < 4:
        doubt = " or is not UTF-8" * (encoding == "utf-8" and before.isascii())
        raise Mistake(line, f"it ends in the middle of a character, so it was cut short{doubt}")
    if _CONTROL_CHARACTER.search(text):
        raise Mistake(0, "it is binary, and not text")
    if encoding != "utf-8":
        raise Mistake(line, "it is not in the encoding that its byte order mark or start shows")
    if must_be_unicode:
        raise Mistake(line, "it is not UTF-8, which TOML must be")
    return None


def _mistake_in(text: str, parse: _Parser) -> Mistake | None:
    try:
        parse(text)
    except Mistake as mistake:
        return mistake
    return None


def _check_merged(text: str) -> None:
    """Refuse a whole merge conflict, which a template can hide and YAML can read as text."""
    start, middle, end = (marker.search(text) for marker in _CONFLICT_MARKERS)
    if start and middle and end:
        raise Mistake(syntax.line_of(text, start.start()), _CONFLICT)


def _is_in_helm_templates(file: Path) -> bool:
    return any(
        folder.name == "templates" and os.path.exists(folder.with_name("Chart.yaml"))
        for folder in file.parents
    )


def _without_tags(text: str, tags: re.Pattern[str] = _TEMPLATE_TAG) -> str:
    """Put a number in place of each template tag, or nothing if a line has only tags."""
    text = tags.sub(lambda tag: re.sub(r"\S[^\r\n]*", _PLACEHOLDER, tag[0]), text)
    text = re.sub(rf"(?m)^[ \t]*{_PLACEHOLDER}[ \t{_PLACEHOLDER}]*(?=\r?$)", "", text)
    numbers = itertools.count(10**9)  # distinct, as they may be keys
    return re.sub(_PLACEHOLDER, lambda _: str(next(numbers)), text)


def _lines_of(text: str, last: int) -> list[str]:
    return text.split("\n", last)[:last] or [""]


def _explained(mistake: Mistake, text: str) -> Mistake:
    """Add a cause that the parser does not know of, or that an editor does not show."""
    if text.startswith("version https://git-lfs"):
        return Mistake(0, "it is a Git LFS pointer, so run `git lfs pull`")
    if re.match(r"\s*<(!doctype|html|\?xml)", text, re.IGNORECASE):
        return Mistake(0, "it is HTML or XML")
    if text.lstrip().startswith("```"):
        return Mistake(1, "it starts with a Markdown code fence")
    if "\r" in text and "\n" not in text:
        return Mistake(mistake.line, f"{mistake.what}, and its lines end in a bare CR")
    # A parser may notice a line's fault only in the next one.
    for back, line in enumerate(reversed(_lines_of(text, mistake.line)[-2:])):
        number = mistake.line - back
        if any(marker.match(line) for marker in _CONFLICT_MARKERS):
            return Mistake(number, _CONFLICT)
        if name := next((name for each, name in _INVISIBLE.items() if each in line), None):
            return Mistake(mistake.line, f"{mistake.what}, and line {number} has {name}")
    return mistake
