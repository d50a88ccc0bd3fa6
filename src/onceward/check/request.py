"""The request under test, its variants, and how to print it without its credentials."""

import base64
import ipaddress
import json
import re
import secrets
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode

import httpx

from onceward.errors import ConfigurationError
from onceward.http.credentials import is_credential
from onceward.http.rules import KEY_HEADER, tokens

PLACEHOLDER = "{key}"
HIDDEN = "***"
_MAX_OTHER_BODIES = 4
_FIELD = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)
_PUBLIC_FIELD = re.compile(
    r"accept(?:-.*)?|content-(?:type|language|encoding)|cache-control|connection|expect|host"
    r"|dnt|if-.*|origin|pragma|prefer|priority|referer|sec-(?:ch|fetch)-.*|te|user-agent"
)

Headers = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Request:
    """A request without its key. `{key}` in its URL or body stands for the key."""

    url: httpx.URL
    method: str
    headers: Headers
    body: str
    key_header: str

    @classmethod
    def parse(
        cls,
        url: str,
        *,
        method: str = "POST",
        headers: Sequence[str] = (),
        data: str | None = None,
        key_header: str = KEY_HEADER,
        allow_remote: bool = False,
    ) -> Self:
        tokens("--method", [method])
        tokens("--key-header", [key_header])
        request = cls(_parse_url(url, allow_remote), method.upper(), (), "", key_header)
        request = request.with_headers(headers, "--header")
        return request if data is None else request.with_body(data, "--data")

    @property
    def port(self) -> int:
        return self.url.port or (443 if self.url.scheme == "https" else 80)

    @property
    def address(self) -> str:
        return self.url.netloc.decode() + ("" if self.url.port else f":{self.port}")

    @property
    def has_credentials(self) -> bool:
        return any(_is_credential(name) for name, _ in self.headers)

    def target(self, key: str) -> str:
        return re.sub(r"(?:\{|%7B)key(?:\}|%7D)", key, self.url.raw_path.decode())

    def content(self, key: str) -> bytes:
        return self.body.replace(PLACEHOLDER, key).encode(errors="surrogateescape")

    def has_body_of(self, other: "Request") -> bool:
        try:
            return bool(json.loads(self.body) == json.loads(other.body))
        except ValueError:
            return self.body == other.body

    def with_headers(self, lines: Sequence[str], option: str) -> Self:
        """Return this request with these headers in place of those of the same names."""
        fields: list[tuple[str, str]] = []
        for number, line in enumerate(lines, 1):
            # The message does not quote the line, which may be a bare token.
            if not (match := _FIELD.fullmatch(line.strip())):
                raise ConfigurationError(
                    f"{option} number {number} is not a header: write one line, as 'Name: value'"
                )
            name = match[1]
            if name.lower() in (self.key_header.lower(), "content-length", "transfer-encoding"):
                raise ConfigurationError(f"leave {name} out of {option}: the check sets it")
            if name.lower() == "host" and any(given.lower() == "host" for given, _ in fields):
                raise ConfigurationError(f"{option} gives Host twice")
            fields.append((name, match[2]))
        names = {name.lower() for name, _ in fields}
        kept = [field for field in self.headers if field[0].lower() not in names]
        return replace(self, headers=(*kept, *fields))

    def with_body(self, body: str, option: str) -> Self:
        types = [value for name, value in self.headers if name.lower() == "content-type"]
        if not types or "json" in types[0].lower():
            try:
                json.loads(body)
            except (ValueError, RecursionError) as error:
                raise ConfigurationError(
                    f"{option} is not JSON ({error}). Put it in single quotes, or for another "
                    "format give its Content-Type with --header."
                ) from None
        typed = () if types else (("Content-Type", "application/json"),)
        return replace(self, body=body, headers=self.headers + typed)

    def with_other_bodies(self) -> list[Self]:
        """Return a few requests whose bodies differ from this one's in one value each."""
        if not self.body:
            return [self.with_body('{"onceward_check": 1}', "--data")]
        try:
            value = json.loads(self.body)
        except ValueError:
            pairs = parse_qsl(self.body, keep_blank_values=True) if "=" in self.body else []
            changed = [urlencode(pairs, safe="{}") for pairs in _changed_forms(pairs)]
            bodies = changed[:_MAX_OTHER_BODIES] or [_changed_text(self.body)]
        else:
            values = [*_changed(value, (int, float)), *_changed(value, (str, bool))]
            values = values[:_MAX_OTHER_BODIES]
            values.append({**value, "onceward_check": 1} if isinstance(value, dict) else [value])
            bodies = [json.dumps(each) for each in values]
        return [replace(self, body=body) for body in bodies]

    def with_made_up_credentials(self) -> Self:
        if not self.has_credentials:
            return self.with_headers([f"Authorization: Bearer {secrets.token_hex(16)}"], "")
        headers = [(n, _made_up(n, v) if _is_credential(n) else v) for n, v in self.headers]
        return replace(self, headers=tuple(headers))

    def as_curl(self, redact: Callable[[str], str]) -> str:
        """Return the shell line that sends this request with the key in $KEY."""

        def quoted(text: str) -> str:
            parts = redact(text).split(PLACEHOLDER)
            return '"$KEY"'.join(shell_word(part) if part else "" for part in parts)

        target = self.target(PLACEHOLDER)
        key_header = re.sub(r"[$`]", r"\\\g<0>", self.key_header).replace("!", "\"'!'\"")
        words = [
            "curl -i",
            *["--globoff"] * bool(re.search(r"[][{}]", self.target(""))),
            f"-X {shell_word(self.method)}",
            quoted(f"{self.url.scheme}://{self.url.netloc.decode()}{target}"),
            f'-H "{key_header}: $KEY"',
        ]
        for name, value in self.headers:
            words += ["-H", shell_word(f"{name}: {HIDDEN if is_private(name) else redact(value)}")]
        if self.body:
            words += ["--data-raw", quoted(self.body)]
        return " ".join(words)


def shell_word(text: str) -> str:
    """Quote the text for a shell, with an escape for each character that a terminal would obey."""
    if text.isprintable():
        return shlex.quote(text)

    def escaped(character: str) -> str:
        if character.isprintable() and character not in "'\\":
            return character
        raw = character.encode(errors="surrogateescape")
        return "\\n" if character == "\n" else "".join(f"\\x{byte:02x}" for byte in raw)

    return f"$'{''.join(map(escaped, text))}'"


def _is_credential(name: str) -> bool:
    return is_credential(name.lower().replace("_", "-").encode())


def is_private(name: str) -> bool:
    """Whether the header's value is kept out of the output. Most headers can hold a secret."""
    return not _PUBLIC_FIELD.fullmatch(name.lower())


def _parse_url(text: str, allow_remote: bool) -> httpx.URL:
    try:
        url = httpx.URL(text)
        is_valid = url.scheme in ("http", "https") and bool(url.host)
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid or not 0 < (80 if url.port is None else url.port) < 65536:
        raise ConfigurationError(
            "the URL must have http:// or https://, a host, and a valid port if any, "
            "as in http://127.0.0.1:8000/orders"
        )
    if url.userinfo:
        raise ConfigurationError("take the login out of the URL, and give it with --header")
    if not (allow_remote or _is_loopback(url.host)):
        raise ConfigurationError(
            f"{url.host} is not a loopback address, and the check makes dozens of real effects. "
            "Use 127.0.0.1 or localhost, or for a test server of your own add --allow-remote."
        )
    return url


def _is_loopback(host: str) -> bool:
    """Whether the host is loopback on its face. No name is looked up."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _made_up(name: str, value: str) -> str:
    """Return a credential of the same form as `value`, which shares no secret with it."""
    token = secrets.token_hex(16)
    if name.lower() == "cookie":
        return re.sub(r"=[^;]*", f"={token}", value)
    scheme, space, _ = value.partition(" ")
    if scheme.lower() == "basic":
        return f"{scheme} {base64.b64encode(f'onceward-check:{token}'.encode()).decode()}"
    if value.isascii() and value.isdigit():
        return _changed_text(value)
    return f"{scheme} {token}" if space and name.lower() == "authorization" else token


def _changed(value: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    """Yield a copy of the JSON value for each scalar of these types, with that one changed."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from ({**value, name: other} for other in _changed(member, kinds))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in _changed(item, kinds))
    elif type(value) in kinds:
        if isinstance(value, str):
            yield _changed_text(value)
        else:
            yield (not value) if isinstance(value, bool) else value + 1


def _changed_forms(pairs: list[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    for at, (name, value) in enumerate(pairs):
        yield [*pairs[:at], (name, _changed_text(value)), *pairs[at + 1 :]]


def _changed_text(text: str) -> str:
    """Change the last digit, which keeps most formats valid, or else add a letter."""
    changed = re.sub(r"\d(?=\D*$)", lambda digit: "2" if digit[0] == "1" else "1", text)
    return changed if changed != text else text + "x"
