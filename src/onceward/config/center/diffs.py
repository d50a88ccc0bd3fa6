"""Makes a unified diff of two versions."""

import bisect
import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from onceward.config import patches
from onceward.config.answers import Diff, FileDiff
from onceward.config.bundle import Config

_CONTEXT_LINES = 3
_MAX_LINES = 400_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# difflib is cubic at worst, so it compares only short stretches between unique lines.
_MAX_STRETCH_LINES = 100


def between(name: str, old: Config, new: Config) -> Diff:
    files, room = [], _MAX_LINES
    for path in sorted({*old.files, *new.files}):
        if (before := old.files.get(path)) == (after := new.files.get(path)):
            continue
        change = "added" if before is None else "deleted" if after is None else "changed"
        before, after = before or b"", after or b""
        if b"\0" in before or b"\0" in after:
            files.append(FileDiff(path, change, [], "binary"))
            continue
        skipped, before, after = _without_shared_ends(before, after)
        if (size := before.count(b"\n") + after.count(b"\n")) > room:
            files.append(FileDiff(path, change, [], "too large"))
            continue
        room -= size
        files.append(FileDiff(path, change, _hunks(before, after, skipped)))
    return Diff(name, old.version, new.version, files)


def _without_shared_ends(old: bytes, new: bytes) -> tuple[int, bytes, bytes]:
    """Cut the common start and end, except for context. Also return the lines cut from the top."""
    start = patches.shared(old, 0, new, 0, len(new))
    tail = patches.shared(old[::-1], 0, new[::-1], 0, min(len(old), len(new)) - start)
    end = len(old) - tail
    for _ in range(_CONTEXT_LINES + 1):
        start = max(old.rfind(b"\n", 0, start), 0)
        end = old.find(b"\n", end) + 1 or len(old)
    start += start > 0
    return old.count(b"\n", 0, start), old[start:end], new[start : end + len(new) - len(old)]


def _hunks(before: bytes, after: bytes, skipped: int) -> list[str]:
    old, new = (_LINE.findall(data.decode(errors="backslashreplace")) for data in (before, after))
    lines = []
    for group in _PatienceDiffMatcher(old, new).get_grouped_opcodes(_CONTEXT_LINES):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        lines.append(f"@@ -{_span(skipped + a, a_end - a)} +{_span(skipped + b, b_end - b)} @@")
        for kind, a, a_end, b, b_end in group:
            lines += _marked(" " if kind == "equal" else "-", old[a:a_end])
            lines += _marked("+", [] if kind == "equal" else new[b:b_end])
    return lines


def _span(start: int, count: int) -> str:
    return f"{start + (count > 0)},{count}"


def _marked(mark: str, lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


class _PatienceDiffMatcher(difflib.SequenceMatcher[str]):
    """Matches lines by the patience diff algorithm, which aligns the unique lines first."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        blocks: list[difflib.Match] = []
        a = b = 0
        for a_end, b_end in [*_unique_in_order(old, new), (len(old), len(new))]:
            for here, there, size in _matches(old[a:a_end], new[b:b_end]):
                _extend(blocks, a + here, b + there, size)
            _extend(blocks, a_end, b_end, int(a_end < len(old)))
            a, b = a_end + 1, b_end + 1
        return [*blocks, difflib.Match(len(old), len(new), 0)]


def _extend(blocks: list[difflib.Match], a: int, b: int, size: int) -> None:
    if blocks and (last := blocks[-1]).a + last.size == a and last.b + last.size == b:
        blocks[-1] = difflib.Match(last.a, last.b, last.size + size)
    elif size:
        blocks.append(difflib.Match(a, b, size))


def _matches(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int]]:
    head = _equal_lines(old, new)
    tail = _equal_lines(old[head:][::-1], new[head:][::-1])
    yield 0, 0, head
    old_rest, new_rest = old[head : len(old) - tail], new[head : len(new) - tail]
    if old_rest and new_rest and max(len(old_rest), len(new_rest)) <= _MAX_STRETCH_LINES:
        for a, b, size in difflib.SequenceMatcher(None, old_rest, new_rest).get_matching_blocks():
            yield head + a, head + b, size
    yield len(old) - tail, len(new) - tail, tail


def _equal_lines(old: list[str], new: list[str]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _unique_in_order(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Return the positions of the most lines that both sides have once, in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    positions = {line: b for b, line in enumerate(new) if in_old[line] == in_new[line] == 1}
    ends: list[int] = []
    before: dict[int, int | None] = {}
    for b in (positions[line] for line in old if line in positions):
        length = bisect.bisect(ends, b)
        before[b] = ends[length - 1] if length else None
        ends[length : length + 1] = [b]
    in_order, last = set(), ends[-1] if ends else None
    while last is not None:
        in_order.add(last)
        last = before[last]
    return [(a, positions[line]) for a, line in enumerate(old) if positions.get(line) in in_order]
