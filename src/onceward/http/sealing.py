"""What an HTTP request stores, with its response encrypted under a key that a repeat derives.

After its first byte, a sealed result has the envelope's size in 4 bytes, the envelope as
MessagePack, a nonce of 12 bytes, and a result of another kind, encrypted with AES-256-GCM.
A record that is not done has only the envelope.
"""

import weakref

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from onceward.http import responses
from onceward.http.responses import Response
from onceward.keys import stored

NONCE_SIZE = 12
_ENVELOPE_AT = 5
_KIND = stored.SEALED[0]


class Envelope(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The part of a sealed result that is in the clear."""

    status: int = 0
    hints: dict[bytes, bytes] | None = None
    """For a guessable key, a short digest of each header, so that a refusal can name one."""
    replaced_cookies: dict[bytes, bytes] | None = None
    """For each cookie that the response set: its tag, and the masked digest of its first value."""
    deleted_cookies: list[bytes] | None = None
    """The digests of the request's cookies that the response deleted."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode
_shared: weakref.WeakValueDictionary[bytes, Response] = weakref.WeakValueDictionary()


def dump(envelope: Envelope, key: bytes = b"", nonce: bytes = b"", result: bytes = b"") -> bytes:
    """The envelope, and after it the result sealed under `key`, if there is one."""
    packed = _encode(envelope)
    ciphertext = key and AESGCM(key).encrypt(nonce, result, None)
    return b"".join((stored.SEALED, len(packed).to_bytes(4), packed, nonce, ciphertext))


def envelope_in(result: bytes) -> Envelope | None:
    """None for a result in the clear, as an operator or 0.5 stored it."""
    return (
        _decode(result[_ENVELOPE_AT : _nonce_at(result)]) if result[:1] == stored.SEALED else None
    )


def unseal(key: bytes, result: bytes) -> bytes:
    """The result inside, or this one if it is in the clear."""
    if not result or result[0] != _KIND:
        return result
    start = _nonce_at(result)
    end = start + NONCE_SIZE
    try:
        return AESGCM(key).decrypt(result[start:end], result[end:], None)
    except (InvalidTag, ValueError):
        return stored.not_stored("its record has been altered")


def shared_response(key: bytes, result: bytes) -> Response:
    """The response to replay, in one copy for all duplicates that hold it at the same time."""
    if result[0] != _KIND:
        return responses.replay(result)
    version = key + result[_nonce_at(result) : _nonce_at(result) + NONCE_SIZE]
    return _shared.get(version) or _shared.setdefault(
        version, responses.replay(unseal(key, result))
    )


def _nonce_at(result: bytes) -> int:
    return _ENVELOPE_AT + int.from_bytes(result[1:_ENVELOPE_AT])
