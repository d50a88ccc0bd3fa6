"""How agents and operators reach the center: its URL, the token, TLS, and its error responses."""

import contextlib
import functools
import hashlib
import ipaddress
import os
import re
import ssl
import urllib.request

import httpx
import msgspec

from onceward.config import wire
from onceward.config.bundle import Files
from onceward.errors import (
    AccessDenied,
    CenterUnavailable,
    ConfigurationError,
    IllegalTransition,
    InvalidConfig,
    NotFound,
    OncewardError,
    VersionConflict,
)
from onceward.keys.identity import readable
from onceward.storage.base import describe

CENTER, TOKEN, CA_FILE = "ONCEWARD_CENTER", "ONCEWARD_TOKEN", "ONCEWARD_CA_FILE"
ADMIN_TOKEN, NODE_TOKEN = "ONCEWARD_ADMIN_TOKEN", "ONCEWARD_NODE_TOKEN"

STATUSES: dict[type[OncewardError], int] = {
    InvalidConfig: 400,
    NotFound: 404,
    IllegalTransition: 409,
    VersionConflict: 412,
}
_MIN_SEARCHED_TOKEN_LENGTH = 20
_UTF_16_MARKS = os.fsdecode(b"\xff\xfe"), os.fsdecode(b"\xfe\xff")
_LOGIN = re.compile(r"://\S*@")  # the login in a proxy's URL
_UNKNOWN_CA = re.compile(r"self.signed certificate|unable to get local issuer")
_DEFAULT_CENTER = "http://127.0.0.1:8750"


class _Problem(msgspec.Struct):
    detail: str


def check_token(source: str, token: str) -> str:
    """Return the token without the line end or byte order mark of a file that it was read from."""
    if token.startswith(_UTF_16_MARKS):
        raise ConfigurationError(f"{source} comes from a file in UTF-16: save that as UTF-8")
    token = token.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").strip()
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise ConfigurationError(f"{source} has a space or a character that no header can carry")
    return token


def digest_of(secret: str) -> str:
    """Return the form in which a center keeps a token."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Access:
    """The center's address, and the token, certificates and proxy that requests to it use."""

    def __init__(self, center: str | None, token: str | None, ca_file: str | None = None) -> None:
        self.url = _parse((center or os.environ.get(CENTER) or _DEFAULT_CENTER).strip())
        self._token = check_token("the token", token or os.environ.get(TOKEN, ""))
        if not self._token:
            raise ConfigurationError(f"no token is given: set ${TOKEN} to one of the center's")
        self.headers = {"Authorization": f"Bearer {self._token}"}
        self.ssl_context = _ssl_context(ca_file or os.environ.get(CA_FILE) or None)
        self.proxy = _proxy_for(self.url)

    def at(self, path: str) -> httpx.URL:
        return self.url.copy_with(path=f"{self.url.path.rstrip('/')}/{path}")

    def refuse_token_in(self, files: Files) -> None:
        """Raise if a file contains the token, as when the center's own folder is published.

        A short token is not looked for, because a file could contain it by chance.
        """
        token = self._token.encode()
        for path, data in files.items() if len(token) >= _MIN_SEARCHED_TOKEN_LENGTH else ():
            if token in data:
                raise InvalidConfig(f"{path} holds your token, which every node would then have")

    def describe(self, cause: BaseException | str) -> str:
        """Return the cause as printable text, without the token or a proxy's login."""
        return readable(
            _LOGIN.sub("://***@", describe(cause, self._token)).removesuffix(": ").encode()
        )

    def unreachable(self, cause: BaseException | str) -> CenterUnavailable:
        why = self.describe(cause)
        if _UNKNOWN_CA.search(why):
            why += f". If its certificate is from a private CA, set ${CA_FILE} to that CA's"
        return CenterUnavailable(f"the center {self.url} is unavailable: {why}")

    def refusal(self, status: int, body: bytes | bytearray) -> OncewardError:
        """Return the exception for an error response."""
        try:
            detail = readable(msgspec.json.decode(body, type=_Problem).detail.encode())
        except wire.MALFORMED:  # the answer of a proxy, or of some other server
            return self.unreachable(f"it answered with the status {status}")
        if status in (401, 403):
            return AccessDenied(f"the center {self.url} answered {status}: {detail}")
        if detail == "Not Found":
            return self.unreachable("it has no such path, so check the URL")
        kind = next((kind for kind, code in STATUSES.items() if code == status), None)
        return kind(detail) if kind else self.unreachable(detail)


def _parse(text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        is_plain = not (url.userinfo or url.query or url.fragment) and (url.port or 0) < 65536
        if url.scheme in ("http", "https") and url.host and is_plain:
            return url
    raise ConfigurationError(
        "the center is a URL such as https://config.example.com:8750, with no password or query"
    )


@functools.cache  # loading the system's certificates takes longer than the rest of an agent's start
def _ssl_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigurationError(f"cannot load the CA file {ca_file}: {describe(error)}") from None


def _proxy_for(url: httpx.URL) -> str | None:
    """Return the environment's proxy for an HTTPS center.

    Plain HTTP never uses one, because the proxy would see the token and the files.
    """
    with contextlib.suppress(ValueError):
        if url.host == "localhost" or ipaddress.ip_address(url.host).is_loopback:
            return None
    if url.scheme != "https" or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxy = urllib.request.getproxies().get("https")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
