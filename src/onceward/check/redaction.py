"""Keeps the command line's credentials out of the report, which often ends up in a CI log."""

import base64
import contextlib
import re
from collections.abc import Sequence
from urllib.parse import unquote

from onceward.check.request import HIDDEN, PLACEHOLDER, Request, is_private

_MIN_SECRET_LENGTH = 4  # to hide a shorter text wherever it occurs would garble the rest
_SECRET_NAME = r"[\w-]{0,40}(?:pass|pwd|secret|token|auth|signature|[_-]key|apikey)[\w-]{0,40}"
_SECRET_VALUE = re.compile(
    rf"""(?:\b{_SECRET_NAME}|(?<=[?&])(?:key|sig))["']?\s*[=:]\s*(?:(?:bearer|basic)\s+)?
        (?:"((?:[^"\\]|\\.)+)"|'([^']+)'|(\{{key\}}|(?![{{\[])[^\s&"',;}}]+))
      | ://[^\s:/@]*:([^\s/]+)@""",
    re.IGNORECASE | re.VERBOSE,
)


class Redactor:
    """Hides the credentials of the command line, wherever a server or a shell repeats them."""

    def __init__(self, requests: Sequence[Request], shell_lines: Sequence[str]) -> None:
        found, texts = set(), [*shell_lines]
        for request in requests:
            texts += [str(request.url), request.body]
            for name, value in request.headers:
                if is_private(name):
                    found |= _secrets_in(name, value)
        for text in texts:
            found |= {"".join(groups) for groups in _SECRET_VALUE.findall(text)}
        found |= {unquote(secret) for secret in found}
        long_enough = [s for s in found - {PLACEHOLDER} if len(s) >= _MIN_SECRET_LENGTH]
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        """Hide the known secrets and whatever is named as one, such as a variant's password."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return _SECRET_VALUE.sub(_without_value, text)

    def output(self, printed: bytes) -> str:
        """Return another program's words, less control codes and secrets."""
        text = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", printed.decode(errors="replace"))
        return self("".join(c for c in text if c.isprintable() or c in "\n\t")).strip()


def _without_value(match: re.Match[str]) -> str:
    start, end = match.span(match.lastindex or 0)
    if match.string[start:end] == PLACEHOLDER:
        return match[0]
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _secrets_in(name: str, value: str) -> set[str]:
    if name.lower() == "cookie":
        return {value, *(pair.partition("=")[2].strip() for pair in value.split(";"))}
    scheme, _, token = value.partition(" ")
    found = {value, token.strip()}
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            found.add(base64.b64decode(token).decode().partition(":")[2])
    return found
