"""What an HTTP request stores, with its response encrypted under a key that a repeat derives."""

import weakref

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from onceward.http import responses
from onceward.http.responses import Response
from onceward.keys import stored

# Duplicates that are answered at the same time share one copy of a response larger than this.
_SHARED_ABOVE = 1 << 16


class Envelope(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The record's result. Until there is a response, it has only `hints`."""

    hints: dict[bytes, bytes] | None
    """For a guessable key, a short digest of each header, so that a refusal can name one."""
    status: int = 0
    nonce: bytes = b""
    ciphertext: bytes = b""
    """A stored result of another kind, encrypted with AES-256-GCM."""
    replaced_cookies: dict[bytes, bytes] | None = None
    """For each cookie that the response set: its tag, and the masked digest of its first value."""
    deleted_cookies: list[bytes] | None = None
    """The digests of the request's cookies that the response deleted."""

    def dump(self) -> bytes:
        return stored.SEALED + _encode(self)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode
_opened: weakref.WeakValueDictionary[bytes, Response] = weakref.WeakValueDictionary()


def seal(key: bytes, nonce: bytes, result: bytes) -> bytes:
    """`nonce` is 12 random bytes."""
    return AESGCM(key).encrypt(nonce, result, None)


def envelope_in(result: bytes) -> Envelope | None:
    """None for a result in the clear, as an operator or 0.5 stored it."""
    return _decode(memoryview(result)[1:]) if result[:1] == stored.SEALED else None


def unseal(key: bytes, envelope: Envelope) -> Response:
    """The response to replay. A large one is shared for as long as anyone holds it."""
    is_shared = len(envelope.ciphertext) > _SHARED_ABOVE
    if is_shared and (response := _opened.get(key + envelope.nonce)):
        return response
    try:
        result = AESGCM(key).decrypt(envelope.nonce, envelope.ciphertext, None)
    except (InvalidTag, ValueError):
        result = stored.not_stored("its record has been altered")
    response = responses.replay(result)
    if is_shared:
        _opened[key + envelope.nonce] = response
    return response
