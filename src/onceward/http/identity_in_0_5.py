"""The digests that 0.5 made of a request. A record that it stored is compared by these."""

from onceward.http import content
from onceward.http.content import Spool
from onceward.http.credentials import is_identifying
from onceward.http.rules import KeyedHead, Rules, User
from onceward.keys.identity import digest


def fingerprint(
    id_: bytes, method: str, path: bytes, query: bytes, type_: bytes, body: Spool
) -> str:
    of_body = content.of_body_in_0_5(type_, body)
    body.reader()  # this rewinds its file for `on_unknown`
    return digest(id_, method, path, query and content.of_fields(query), of_body).hex()


def credentials(id_: bytes, head: KeyedHead, rules: Rules, *, has_caller: bool) -> str:
    named, found = rules.named_credentials, []
    for given, value in head.headers:
        name = given.lower()
        if name == b"cookie":
            found += [(name, pair.strip()) for pair in value.split(b";")]
        elif (name in named or is_identifying(name)) and name != rules.header.lower().encode():
            found.append((name, value))
    if has_caller:
        has_session = head.user is User.OF_A_SESSION
        found = [
            (name, value)
            for name, value in found
            if (head.user and name in named) or (has_session and name != b"cookie")
        ]
    found.sort(key=_name)
    return digest(id_, found).hex() if found else ""


def _name(credential: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    name, value = credential
    return name, value.partition(b"=")[0] if name == b"cookie" else b""
