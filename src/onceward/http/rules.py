"""The HTTP rules: which requests are the same, and what a response means. No I/O."""

import enum
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple, Unpack
from urllib.parse import unquote, urljoin, urlsplit

from onceward.errors import ConfigurationError
from onceward.http import content
from onceward.http.responses import Headers, Refusal, header
from onceward.http.spool import Spool
from onceward.keys.identity import Identity, digest, key_bytes, readable
from onceward.keys.policy import Options, Policy

LONGEST_KEY = 255

_NOT_DONE = frozenset({401, 403, 404, 405, 408, 425, 429})
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_QUOTED = re.compile(rb'"((?:[^"\\]|\\["\\])*)"')
# By the words in a header's name, since each gateway has its own: X-Api-Key, X-Tenant-ID.
_IDENTIFYING = re.compile(
    rb"(?:^|[-_])(?:authorization|authentication|auth|cookie|token|jwt|secret|(?:api)?key|session"
    rb"|user(?:id|name)?|email|principal|tenant(?:id)?|org|organi[sz]ation|account|customer"
    rb"|merchant|workspace|consumer|client[-_](?:id|cert))(?:$|[-_])"
)
# These match too, but describe the request, and may change on a retry.
_INCIDENTAL = re.compile(rb"user-agent|^sec-|[cx]srf|idempoten|captcha|^proxy-|timestamp|nonce")


class Outcome(enum.Enum):
    DONE = enum.auto()
    NOT_DONE = enum.auto()
    FAILED = enum.auto()


class KeyedHead(NamedTuple):
    key: bytes
    content_type: bytes
    credentials: list[tuple[bytes, bytes]]


class _Role(enum.Enum):
    KEY = enum.auto()
    CREDENTIAL = enum.auto()
    TYPE = enum.auto()
    LENGTH = enum.auto()


class HttpOptions(Options, total=False):
    methods: Iterable[str]
    """The methods to guard: POST and PATCH."""
    required: bool
    """Answer 400 to a guarded method that has no key."""
    header: str
    """Where the key is: Idempotency-Key."""
    credentials: Iterable[str]
    """More headers that tell who is calling."""
    max_body: int
    """The largest keyed request body, in bytes: 100 MiB."""
    max_response: int
    """The largest response body that is stored, in bytes: 10 MiB."""


class Rules:
    def __init__(
        self,
        *,
        methods: Iterable[str] = ("POST", "PATCH"),
        required: bool = False,
        header: str = "Idempotency-Key",
        credentials: Iterable[str] = (),
        max_body: int = 100 << 20,
        max_response: int = 10 << 20,
        **options: Unpack[Options],
    ) -> None:
        self.policy = Policy("http", **options)
        self.methods = frozenset(method.upper() for method in _tokens("methods", methods))
        self.max_body = _size("max_body", max_body)
        self.max_response = _size("max_response", max_response)
        self._required = required
        (self._header,) = _tokens("header", [header])
        self._named = {
            **{n.lower().encode(): _Role.CREDENTIAL for n in _tokens("credentials", credentials)},
            b"content-type": _Role.TYPE,
            b"content-length": _Role.LENGTH,
            header.lower().encode(): _Role.KEY,
        }
        self._role = functools.lru_cache(maxsize=512)(self._find_role)

    def _find_role(self, name: bytes) -> _Role | None:
        name = name.lower()
        identifying = _IDENTIFYING.search(name) and not _INCIDENTAL.search(name)
        return self._named.get(name) or (_Role.CREDENTIAL if identifying else None)

    def read_head(self, headers: Headers) -> KeyedHead | None:
        """None for a request that has no key."""
        keys, credentials, content_type, length = set(), [], b"", b""
        for name, value in headers:
            role = self._role(name)
            if role is None:
                continue
            if role is _Role.KEY:
                keys.add(_unquoted(value.strip()))
            elif role is _Role.TYPE:
                content_type = content_type or value
            elif role is _Role.LENGTH:
                length = value
            elif name.lower() == b"cookie":  # a proxy may split or join these
                credentials += [(b"cookie", crumb.strip()) for crumb in value.split(b";")]
            else:
                credentials.append((name.lower(), value))
        if not keys:
            if self._required:
                raise Refusal("key-missing", f"Send a unique {self._header} header.")
            return None
        key = keys.pop()
        if keys:
            raise Refusal("key-invalid", f"{self._header} was sent with two values: send one.")
        if not 0 < len(key) <= LONGEST_KEY:
            raise Refusal("key-invalid", f"{self._header} must be 1 to {LONGEST_KEY} characters.")
        if length.isdigit():
            self.check_size(int(length[:30]))
        return KeyedHead(key, content_type, credentials)

    def check_size(self, size: int) -> None:
        if size > self.max_body:
            raise Refusal(
                "body-too-large", f"A request with a key may have up to {self.max_body} bytes."
            )

    def identify(
        self, head: KeyedHead, caller: object, method: str, path: str, query: bytes, body: Spool
    ) -> Identity:
        name = self.policy.name
        # Every digest is salted with the id, so no table of guesses serves two records.
        if caller is None or caller == "":
            id_ = digest(name, head.key)
            ordered = sorted(head.credentials, key=_credential_name)
            credentials = digest(id_, ordered).hex() if ordered else ""
        else:
            parts = caller if isinstance(caller, tuple) else (caller,)
            id_ = digest(name, head.key, [key_bytes(p, "what `caller` returned") for p in parts])
            credentials = ""
        request = digest(
            id_,
            method,
            path.rstrip("/").encode("utf-8", "surrogatepass"),
            content.of_fields(query),
            content.of_body(head.content_type, body),
        )
        return Identity(id_, name, readable(head.key), request.hex(), credentials)

    def outcome(self, status: int, headers: Headers, path: str) -> Outcome:
        if status < 300:
            return Outcome.DONE
        if status in _NOT_DONE or status in self.policy.retry_statuses:
            return Outcome.NOT_DONE
        if status >= 500:
            # A framework may have made it from any exception, so it takes one that covers all.
            covered = issubclass(Exception, self.policy.retry_errors)
            return Outcome.NOT_DONE if covered else Outcome.FAILED
        if status in (307, 308) and _leads_to(path, header(headers, b"location")):
            return Outcome.NOT_DONE
        return Outcome.DONE


def _credential_name(credential: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    # Not by value: where a name is repeated, the order may decide who the caller is.
    name, value = credential
    return name, value.partition(b"=")[0] if name == b"cookie" else b""


def _leads_to(path: str, location: bytes | None) -> bool:
    if location is None:
        return False
    try:
        target = unquote(urlsplit(location.decode("latin-1")).path)
        absolute = b"//" in location.partition(b"?")[0]
        return (target if absolute else urljoin(path, target)).rstrip("/") == path.rstrip("/")
    except ValueError:
        return False


def _unquoted(value: bytes) -> bytes:
    match = _QUOTED.fullmatch(value) if value.startswith(b'"') else None
    return re.sub(rb"\\(.)", rb"\1", match[1]) if match else value


def _tokens(option: str, given: Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in names:
        if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
            raise ConfigurationError(f"{option} takes names as HTTP writes them, not {name!r}")
    return names


def _size(option: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ConfigurationError(f"{option} must be a whole number of bytes, not {value!r}")
    return value
