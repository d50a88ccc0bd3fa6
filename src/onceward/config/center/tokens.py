"""The center's tokens, and the sessions of its page."""

import enum
import hashlib
import hmac
import os
import secrets
import tempfile
import time
from pathlib import Path

from onceward.config.access import ADMIN_TOKEN, NODE_TOKEN, check_token
from onceward.errors import ConfigurationError

SESSION_LIFE = 12 * 3600


class Role(enum.IntEnum):
    NOBODY = 0
    NODE = 1
    ADMIN = 2


class Tokens:
    """The accepted tokens. A variable can list several, separated by spaces, for a rotation."""

    def __init__(self, file: Path) -> None:
        given = {name: os.environ.get(name, "").split() for name in (ADMIN_TOKEN, NODE_TOKEN)}
        self.file = None if all(given.values()) else file
        for name in given:
            given[name] = given[name] or _read_tokens(file, name)
            for token in given[name]:
                check_token(f"${name}", token)
        if not set(given[ADMIN_TOKEN]).isdisjoint(given[NODE_TOKEN]):
            raise ConfigurationError(
                f"${ADMIN_TOKEN} and ${NODE_TOKEN} are the same, so any node could publish"
            )
        # Tokens are compared by digest, so that the timing does not even reveal their length.
        self._roles = [
            (_digest(token), role)
            for name, role in ((ADMIN_TOKEN, Role.ADMIN), (NODE_TOKEN, Role.NODE))
            for token in given[name]
        ]

    def role_of(self, token: str) -> Role:
        shown = _digest(token)
        return Role(max(role * hmac.compare_digest(shown, ours) for ours, role in self._roles))

    def new_session(self, token: str) -> str:
        """Return a signed cookie, which every replica accepts until its token is withdrawn."""
        return _signed(_digest(token), f"{time.time() + SESSION_LIFE:.0f}")

    def is_session(self, cookie: str) -> bool:
        until = cookie.partition(".")[0]
        return any(
            hmac.compare_digest(_signed(key, until).encode(), cookie.encode())
            for key, role in self._roles
            if role is Role.ADMIN
        ) and time.time() < int(until)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _signed(key: bytes, until: str) -> str:
    return f"{until}.{hmac.new(key, f'session {until}'.encode(), 'sha256').hexdigest()}"


def _read_tokens(file: Path, name: str) -> list[str]:
    """Return the tokens that the file has for this variable, and make the file if it is missing."""
    try:
        if not file.exists():
            _create_token_file(file)
        if file.stat().st_mode & 0o077:
            file.chmod(0o600)
        lines = file.read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        remedy = f"Set ${name} instead" if file.parent.is_dir() else "Make that folder first"
        raise ConfigurationError(
            f"cannot keep the tokens in {file}: {error.strerror}. {remedy}"
        ) from None
    kept = {key.strip(): value for key, _, value in (line.partition("=") for line in lines)}
    if tokens := kept.get(name, "").strip().strip("\"'").split():
        return tokens
    raise ConfigurationError(f"{file} has no {name}: add it, or delete the file to get new tokens")


def _create_token_file(file: Path) -> None:
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
        draft.writelines(f"{name}={secrets.token_hex(24)}\n" for name in (ADMIN_TOKEN, NODE_TOKEN))
        draft.flush()
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, file)
        except FileExistsError:  # another center was quicker
            return
