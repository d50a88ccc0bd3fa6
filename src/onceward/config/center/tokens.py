"""Who may do what: the center's own tokens, the named ones in the store, and the page's logins.

Only digests are kept or compared, so neither the store nor the timing reveals a token.
"""

import hmac
import json
import os
import re
import secrets
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, func, select

from onceward.config import bundle
from onceward.config.access import ADMIN_TOKEN, NODE_TOKEN, check_token, digest_of
from onceward.config.answers import NewToken, RevokeToken, TokenEntry
from onceward.config.center.tables import SESSIONS, TOKENS, now
from onceward.errors import ConfigurationError, IllegalTransition, InvalidConfig, NotFound
from onceward.runtime.durations import iso
from onceward.versions import insert_once

SESSION_LIFE = 12 * 3600
_MAX_TOKENS = 10_000
# A line of the token file, which a shell reads too.
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(\w+)\s*=(.*?)(?:\s#|$)")
_NOT_A_TOKEN = re.compile(r"^(?:[#;(]|//)|:$|^\W+$")
# Each token has a random nonce, so any change to the table changes this.
_SIGNATURE = select(func.count(), func.coalesce(func.sum(TOKENS.c.nonce), 0))


@dataclass(eq=False)
class Grant:
    """What one token may do. A config's name that ends in * stands for all that start so."""

    name: str = ""
    """A named token's name. It is empty for the center's own tokens."""
    read: Collection[str] = ()
    publish: Collection[str] = ()
    is_admin: bool = False
    is_revoked: bool = False

    def may_read(self, config: str) -> bool:
        return _is_among(config, self.read) or self.may_publish(config)

    def may_publish(self, config: str) -> bool:
        """Return whether it may change this config, and see its old versions in a diff."""
        return self.is_admin or _is_among(config, self.publish)


def _is_among(config: str, names: Collection[str]) -> bool:
    return any(config.startswith(n[:-1]) if n.endswith("*") else config == n for n in names)


class Tokens:
    """The accepted tokens. A variable can list several, separated by spaces, for a rotation."""

    def __init__(self, file: Path, *, has_node_token: bool = True) -> None:
        variables = (ADMIN_TOKEN, NODE_TOKEN) if has_node_token else (ADMIN_TOKEN,)
        given = {name: _split(f"${name}", os.environ.get(name, "")) for name in variables}
        self.file = None if all(given.values()) else file
        for name in given:
            given[name] = given[name] or _read_tokens(file, name)
        if not set(given[ADMIN_TOKEN]).isdisjoint(given.get(NODE_TOKEN, ())):
            raise ConfigurationError(
                f"${ADMIN_TOKEN} and ${NODE_TOKEN} are the same, so any node could publish"
            )
        self._own = {
            digest_of(token): Grant(read=["*"], is_admin=name == ADMIN_TOKEN)
            for name, listed in given.items()
            for token in listed
        }
        self._named: dict[str, Grant] = {}
        self._signature: object = None

    def own(self, token: str) -> Grant | None:
        """Return the grant of the admin's or the nodes' token, which needs no store."""
        return self._own.get(digest_of(token))

    def named(self, token: str) -> Grant | None:
        """Return a named token's grant, as of the last `update`."""
        return self._named.get(digest_of(token))

    def read_changes(self, db: Connection) -> tuple[object, dict[str, Grant]] | None:
        """Return what `update` takes, if the named tokens have changed since it was called."""
        if (signature := tuple(db.execute(_SIGNATURE).one())) == self._signature:
            return None
        rows = db.execute(select(TOKENS.c.digest, TOKENS.c.name, TOKENS.c.scope))
        return signature, {row.digest: Grant(row.name, **json.loads(row.scope)) for row in rows}

    def update(self, signature: object, stored: dict[str, Grant]) -> None:
        """Take over the stored tokens, and mark the grants of those that are gone as revoked."""
        for digest, grant in self._named.items():
            if digest in stored and vars(stored[digest]) == vars(grant):
                stored[digest] = grant  # which open connections hold
            else:
                grant.is_revoked = True
        self._signature, self._named = signature, stored

    def open_session(self, db: Connection, token: str, grant: Grant) -> str:
        """Return a new login's cookie, which every replica accepts."""
        cookie, at = secrets.token_urlsafe(32), now(db)
        db.execute(SESSIONS.delete().where(SESSIONS.c.expires_at < at))
        row = {"id": digest_of(cookie), "proof": _proof(cookie, digest_of(token))}
        db.execute(SESSIONS.insert(), row | {"name": grant.name, "expires_at": at + SESSION_LIFE})
        return cookie

    def session(self, db: Connection, cookie: str) -> Grant | None:
        """Return a login's grant, unless it has ended or its token is no longer accepted."""
        is_open = SESSIONS.c.id == digest_of(cookie), SESSIONS.c.expires_at > now(db)
        if not (row := db.execute(select(SESSIONS).where(*is_open)).first()):
            return None
        for digest, grant in (self._named if row.name else self._own).items():
            if grant.name == row.name and hmac.compare_digest(_proof(cookie, digest), row.proof):
                return grant
        return None


def close_session(db: Connection, cookie: str) -> None:
    db.execute(SESSIONS.delete().where(SESSIONS.c.id == digest_of(cookie)))


def _proof(cookie: str, token_digest: str) -> str:
    """Tie a login to its token, in a form that does not help a reader of the store to guess it."""
    return hmac.new(cookie.encode(), token_digest.encode(), "sha256").hexdigest()


def create(db: Connection, _: str, command: NewToken) -> str:
    """Store a named token. The command makes the token, and sends only its digest."""
    bundle.check_name("a token's name", command.name)
    for config in (*command.read, *command.publish):
        bundle.check_name("a config's name", config)
    if not (command.read or command.publish):
        raise InvalidConfig("the token could do nothing: give it --read or --publish")
    if db.execute(_SIGNATURE).one()[0] >= _MAX_TOKENS:
        raise InvalidConfig(f"there are too many tokens: the limit is {_MAX_TOKENS:,}")
    scope = json.dumps({"read": sorted({*command.read}), "publish": sorted({*command.publish})})
    row = {"name": command.name, "digest": command.digest, "scope": scope, "created_at": now(db)}
    if not insert_once(db, TOKENS, row | {"nonce": secrets.randbits(31)}):
        raise IllegalTransition(
            f"there is a token named {command.name} already: revoke it, or choose another name"
        )
    return command.name


def revoke(db: Connection, _: str, command: RevokeToken) -> str:
    name = bundle.check_name("a token's name", command.name)
    if not db.execute(TOKENS.delete().where(TOKENS.c.name == name)).rowcount:
        raise NotFound(f"there is no token named {name}")
    return name


def listed(db: Connection) -> list[TokenEntry]:
    rows = sorted(db.execute(select(TOKENS.c.name, TOKENS.c.created_at, TOKENS.c.scope)))
    return [TokenEntry(name, iso(at), **json.loads(scope)) for name, at, scope in rows]


def _split(source: str, text: str) -> list[str]:
    """Return the tokens in a list. Refuse a comment or a title, whose words would each be one."""
    words = [token for word in text.split() if (token := check_token(source, word))]
    has_phrase_and_more = "\n" in text.strip() and len(words) > len(text.strip().split("\n"))
    if has_phrase_and_more or (len(words) > 1 and any(map(_NOT_A_TOKEN.search, words))):
        raise ConfigurationError(
            f"{source} has a comment or a title, and each of its words would count as a token: "
            "leave only the tokens"
        )
    return words


def _read_tokens(file: Path, name: str) -> list[str]:
    """Return the tokens that the file has for this variable, and make the file if it is missing."""
    try:
        if not file.exists():
            _create_token_file(file)
        if file.stat().st_mode & 0o077:
            file.chmod(0o600)
        data = file.read_bytes()
    except OSError as error:
        remedy = f"Set ${name} instead" if file.parent.is_dir() else "Make that folder first"
        raise ConfigurationError(
            f"cannot keep the tokens in {file}: {error.strerror}. {remedy}"
        ) from None
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    kept = {found[1]: found[2] for found in map(_ASSIGNMENT.match, lines) if found}
    if tokens := _split(f"{name} in {file}", kept.get(name, "").strip().strip("\"'")):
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
