"""A file's new content as pieces of its old one. It works on bytes, so on one long line too."""

from typing import TypeAlias

from onceward.errors import InvalidConfig

# New bytes, or the start and the length of a run of the old ones.
Piece: TypeAlias = bytes | tuple[int, int]

_ANCHOR = 32
_NEAR = 8192
_MAX_STRIDE = 4096
# Searching costs at most this many passes over the file. What is left then travels whole.
_PASSES = 256


def make(old: bytes, new: bytes) -> list[Piece]:
    pieces: list[Piece] = []
    old_backwards, new_backwards = old[::-1], new[::-1]
    budget = _PASSES * (len(old) + len(new))
    done = expected = gap = 0
    while (probe := done + gap) + _ANCHOR <= len(new) and budget > 0:
        found, cost = _find(old, new[probe : probe + _ANCHOR], expected, far=gap >= 8 * _ANCHOR)
        budget -= cost
        if found < 0:
            gap += min(max(gap, _ANCHOR), _MAX_STRIDE)
            continue
        back = shared(old_backwards, len(old) - found, new_backwards, len(new) - probe, gap)
        ahead = shared(old, found, new, probe, len(new))
        pieces += [new[done : probe - back], (found - back, back + ahead)]
        done, expected, gap = probe + ahead, found + ahead, 0
    tail = shared(old_backwards, 0, new_backwards, 0, len(new) - done)
    pieces += [new[done : len(new) - tail], (len(old) - tail, tail) if tail else b""]
    return [piece for piece in pieces if piece]


def apply(old: bytes, pieces: list[Piece], most: int) -> bytes:
    made, source = bytearray(), memoryview(old)
    for piece in pieces:
        made += piece if isinstance(piece, bytes) else source[piece[0] : sum(piece)]
        if len(made) > most:
            raise InvalidConfig("a patch makes the files too large")
    return bytes(made)


def _find(old: bytes, anchor: bytes, expected: int, *, far: bool) -> tuple[int, int]:
    """The nearest place, as a repetitive file has many, and what the search cost."""
    reach = len(old) if far else _NEAR
    found = old.find(anchor, expected, expected + reach)
    if found < 0:
        found = old.rfind(anchor, max(expected - reach, 0), expected + _ANCHOR)
    return found, max(2 * reach, _NEAR)


def shared(old: bytes, here: int, new: bytes, there: int, most: int) -> int:
    """How many bytes are equal from these two places on."""
    most = min(most, len(old) - here, len(new) - there)
    length, step = 0, _ANCHOR
    while step := min(step, most - length):
        if old.startswith(new[there + length : there + length + step], here + length):
            length, step = length + step, step * 2
        else:
            most, step = length + step - 1, step // 2
    return length
