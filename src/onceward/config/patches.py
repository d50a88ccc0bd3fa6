"""Binary patches, which describe a file's new content as new bytes and ranges of the old content.

They work on bytes and not on lines, so a file that is one long line can be patched too.
"""

from typing import AnyStr, TypeAlias

from onceward.errors import InvalidConfig

# A piece is either new bytes, or the start and length of a range of the old content.
Piece: TypeAlias = bytes | tuple[int, int]

_ANCHOR_BYTES = 32
_NEARBY_BYTES = 8192
_MAX_STRIDE_BYTES = 4096
# The search reads the file at most this many times. Whatever is left is then sent as new bytes.
_MAX_PASSES = 256


def make(old: bytes, new: bytes) -> list[Piece]:
    pieces: list[Piece] = []
    old_backwards, new_backwards = old[::-1], new[::-1]
    budget = _MAX_PASSES * (len(old) + len(new))
    done = expected = gap = 0
    while (probe := done + gap) + _ANCHOR_BYTES <= len(new) and budget > 0:
        found, cost = _find(
            old, new[probe : probe + _ANCHOR_BYTES], expected, far=gap >= 8 * _ANCHOR_BYTES
        )
        budget -= cost
        if found < 0:
            gap += min(max(gap, _ANCHOR_BYTES), _MAX_STRIDE_BYTES)
            continue
        back = shared(old_backwards, len(old) - found, new_backwards, len(new) - probe, gap)
        ahead = shared(old, found, new, probe, len(new))
        pieces += [new[done : probe - back], (found - back, back + ahead)]
        done, expected, gap = probe + ahead, found + ahead, 0
    tail = shared(old_backwards, 0, new_backwards, 0, len(new) - done)
    pieces += [new[done : len(new) - tail], (len(old) - tail, tail) if tail else b""]
    return [piece for piece in pieces if piece]


def apply(old: bytes, pieces: list[Piece], limit: int) -> bytes:
    parts = []
    for piece in pieces:
        parts.append(part := piece if isinstance(piece, bytes) else old[piece[0] : sum(piece)])
        if (limit := limit - len(part)) < 0:
            raise InvalidConfig("a patch makes the files too large")
    return b"".join(parts)


def _find(old: bytes, anchor: bytes, expected: int, *, far: bool) -> tuple[int, int]:
    """Return the anchor's offset nearest to `expected` or -1, and the cost of the search."""
    reach = len(old) if far else _NEARBY_BYTES
    found = old.find(anchor, expected, expected + reach)
    if found < 0:
        found = old.rfind(anchor, max(expected - reach, 0), expected + _ANCHOR_BYTES)
    return found, max(2 * reach, _NEARBY_BYTES)


def shared(old: AnyStr, old_start: int, new: AnyStr, new_start: int, limit: int) -> int:
    """Return how many bytes or characters are equal from these two offsets on, up to `limit`."""
    limit = min(limit, len(old) - old_start, len(new) - new_start)
    length, step = 0, _ANCHOR_BYTES
    while step := min(step, limit - length):
        if old.startswith(new[new_start + length : new_start + length + step], old_start + length):
            length, step = length + step, step * 2
        else:
            limit, step = length + step - 1, step // 2
    return length
