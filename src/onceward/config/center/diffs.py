"""Makes a unified diff of two versions, and marks what has changed within its lines."""

import bisect
import difflib
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from onceward.config import patches
from onceward.config.answers import Diff, FileDiff
from onceward.config.bundle import Config, folders_of

_CONTEXT_LINES = 3
_MAX_LINES = 400_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# difflib is cubic at worst, so it compares only short stretches between unique lines.
_MAX_STRETCH_LINES = 100

_WORD = re.compile(r"\w+")
# Marking the changes within lines takes at most this many steps, of a character each, for a diff.
_MAX_MARKING_STEPS = 1_000_000
# These two bound its memory.
_MAX_ANCHORED_CHARACTERS, _MAX_SEARCH_STEPS = 300_000, 100_000
# After a change, two texts count as back in step once this many characters are equal.
_RESYNC_CHARACTERS = 12
_MAX_WORD_CHARACTERS = 20
# A longer line is shown as its changes, with some characters on either side of each.
_MAX_SHORT_LINE, _CONTEXT_CHARACTERS = 400, 100
_MAX_SHOWN_CHANGE = 20_000

Span: TypeAlias = tuple[int, int]
Change: TypeAlias = tuple[Span, Span]
"""A part of the old text, and the part of the new one that replaces it."""


class Piece(NamedTuple):
    """A part of a diff's line, as it is shown."""

    kind: Literal["plain", "marked", "gap"]
    text: str


def between(name: str, old: Config, new: Config) -> Diff:
    files, room, marker = [], _MAX_LINES, _Marker()
    was_executable, is_executable = set(old.layout.executable), set(new.layout.executable)
    for path in sorted({*old.files, *new.files}):
        before, after = old.files.get(path), new.files.get(path)
        is_switched = after is not None and (path in was_executable) != (path in is_executable)
        if before == after and not is_switched:
            continue
        change = "added" if before is None else "deleted" if after is None else "changed"
        file = FileDiff(path, change, [], executable=path in is_executable if is_switched else None)
        files.append(file)
        if before == after:
            continue
        before, after = before or b"", after or b""
        if b"\0" in before or b"\0" in after:
            file.omitted = "binary"
            continue
        skipped, before, after = _without_shared_ends(before, after)
        if (size := before.count(b"\n") + after.count(b"\n")) > room:
            file.omitted = "too large"
            continue
        room -= size
        _add_hunks(file, before, after, skipped, marker)
    files += (FileDiff(f"{path}/", "added", []) for path in _folders_only_in(new, old))
    files += (FileDiff(f"{path}/", "deleted", []) for path in _folders_only_in(old, new))
    return Diff(name, old.version, new.version, sorted(files, key=lambda file: file.path))


def pieces(file: FileDiff, index: int) -> Iterator[Piece]:
    """Yield a line for people to read: with its changes marked, and if it is long, little else."""
    line, marks = file.lines[index], file.marks.get(index)
    if marks is None and line[0] in "+-":
        yield from _shortened(Piece("plain", line), _MAX_SHOWN_CHANGE // 2)
        return
    context, at = _CONTEXT_CHARACTERS if len(line) > _MAX_SHORT_LINE else len(line), 0
    for start, end in marks or ():
        yield from _shortened(Piece("plain", line[at:start]), context)
        yield from _shortened(Piece("marked", line[start:end]), _MAX_SHOWN_CHANGE // 2)
        at = end
    yield from _shortened(Piece("plain", line[at:]), context)


def _shortened(piece: Piece, kept: int) -> Iterator[Piece]:
    """Yield a piece, or if that saves enough, only `kept` characters at each of its ends."""
    kind, text = piece
    if (left_out := len(text) - 2 * kept) < _CONTEXT_CHARACTERS:
        yield piece
        return
    yield Piece(kind, text[:kept])
    yield Piece("gap", f"[… {left_out:,} characters …]")
    yield Piece(kind, text[-kept:])


def _folders_only_in(one: Config, other: Config) -> set[str]:
    """Return the empty folders of one version that the other lacks, even with something in them."""
    if not (folders := set(one.layout.folders)):
        return folders
    return folders - folders_of([*other.files, *(f"{each}/" for each in other.layout.folders)])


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


def _add_hunks(
    file: FileDiff, before: bytes, after: bytes, skipped: int, marker: "_Marker"
) -> None:
    old, new = (_LINE.findall(data.decode(errors="backslashreplace")) for data in (before, after))
    for group in _PatienceDiffMatcher(old, new).get_grouped_opcodes(_CONTEXT_LINES):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        spans = _line_range(skipped + a, a_end - a), _line_range(skipped + b, b_end - b)
        file.lines.append("@@ -{} +{} @@".format(*spans))
        for kind, a, a_end, b, b_end in group:
            if kind == "equal":
                _add_lines(file, " ", old[a:a_end], None)
                continue
            removed, added = marker.changes(old[a:a_end], new[b:b_end])
            _add_lines(file, "-", old[a:a_end], removed)
            _add_lines(file, "+", new[b:b_end], added)


def _line_range(start: int, count: int) -> str:
    return f"{start + (count > 0)},{count}"


def _add_lines(file: FileDiff, sign: str, lines: list[str], changes: list[Span] | None) -> None:
    """Add lines to a diff. `changes` are positions in the text that the lines make together."""
    waiting, start = deque(changes or ()), 0
    for line in lines:
        text, marks, end = line.removesuffix("\n"), [], start + len(line)
        while waiting and waiting[0][0] <= start + len(text):
            first, last = waiting.popleft()
            marks.append((len(sign) + first - start, len(sign) + min(last - start, len(text))))
            if last > end:
                waiting.appendleft((end, last))
        if changes is not None and marks != [(len(sign), len(sign + text))]:
            file.marks[len(file.lines)] = marks
        file.lines.append(sign + text)
        if text == line:
            file.lines.append("\\ No newline at end of file")
        start = end


class _Marker:
    """Finds what has changed within lines, in time that is linear in their size.

    Once its steps are used up, it marks all from the first change to the last.
    """

    def __init__(self) -> None:
        self._steps_left = _MAX_MARKING_STEPS

    def changes(
        self, removed: list[str], added: list[str]
    ) -> tuple[list[Span], list[Span]] | tuple[None, None]:
        """Return the changed parts of some lines, and of those that replace them."""
        if not (removed and added):
            return None, None
        # Short lines can be read without marks, so half of the steps are kept for long ones.
        is_short = max(map(len, removed + added)) < _MAX_SHORT_LINE
        if is_short and self._steps_left < _MAX_MARKING_STEPS / 2 + sum(map(len, removed + added)):
            return None, None
        old, new = "".join(removed), "".join(added)
        found: list[Change] = []
        a = b = 0
        for a_end, b_end in [*self._anchors(old, new), (len(old), len(new))]:
            for here, there in self._differences(old[a:a_end], new[b:b_end]):
                found.append(((a + here[0], a + here[1]), (b + there[0], b + there[1])))
            a, b = a_end, b_end
        return _in_whole_words(old, new, found)

    def _anchors(self, old: str, new: str) -> list[tuple[int, int]]:
        """Return where both texts have a unique word, which keeps similar records apart."""
        if (size := len(old) + len(new)) > min(self._steps_left, _MAX_ANCHORED_CHARACTERS):
            return []
        self._steps_left -= size
        ours, theirs = list(_WORD.finditer(old)), list(_WORD.finditer(new))
        pairs = _unique_in_order([word[0] for word in ours], [word[0] for word in theirs])
        return [(ours[a].start(), theirs[b].start()) for a, b in pairs]

    def _differences(self, old: str, new: str) -> Iterator[Change]:
        if old == new:
            return
        a = b = patches.shared(old, 0, new, 0, len(new))
        tail = patches.shared(old[::-1], 0, new[::-1], 0, min(len(old), len(new)) - a)
        old, new = old[: len(old) - tail], new[: len(new) - tail]
        while a < len(old) or b < len(new):
            a_end, b_end = self._back_in_step(old, a, new, b)
            yield (a, a_end), (b, b_end)
            equal = patches.shared(old, a_end, new, b_end, len(new))
            a, b = a_end + equal, b_end + equal

    def _back_in_step(self, old: str, a: int, new: str, b: int) -> tuple[int, int]:
        """Return the nearest positions from which the texts agree again, or else their ends.

        Each step passes a character of at least one text for good, which keeps the time linear.
        """
        in_old: dict[str, int] = {}
        in_new: dict[str, int] = {}
        self._steps_left -= _RESYNC_CHARACTERS  # so that the number of marks is bounded too
        rest = max(len(old) - a, len(new) - b)
        for step in range(min(rest, self._steps_left, _MAX_SEARCH_STEPS)):
            self._steps_left -= 1
            here, there = min(a + step, len(old)), min(b + step, len(new))
            ours = old[here : here + _RESYNC_CHARACTERS]
            theirs = new[there : there + _RESYNC_CHARACTERS]
            if ours == theirs:
                return here, there
            if ours in in_new:
                return here, in_new[ours]
            if theirs in in_old:
                return in_old[theirs], there
            in_old.setdefault(ours, here)
            in_new.setdefault(theirs, there)
        return len(old), len(new)


def _in_whole_words(old: str, new: str, changes: list[Change]) -> tuple[list[Span], list[Span]]:
    """Widen changes to whole words, since "tru" and "fals" are hard to read."""
    in_old: list[Span] = []
    in_new: list[Span] = []
    limits = [a for (a, _), _ in changes[1:]] + [len(old)]
    for ((a, a_end), (b, b_end)), limit in zip(changes, limits, strict=False):
        earlier = old[max(a - _MAX_WORD_CHARACTERS, in_old[-1][1] if in_old else 0) : a]
        later = old[a_end : min(a_end + _MAX_WORD_CHARACTERS, limit)]
        back = _rest_of_word(earlier[::-1], old[a:a_end][:1] + new[b:b_end][:1])
        ahead = _rest_of_word(later, old[a:a_end][-1:] + new[b:b_end][-1:])
        a, b = a - back, b - back
        if in_old and in_old[-1][1] == a:
            a, b = in_old.pop()[0], in_new.pop()[0]
        in_old.append((a, a_end + ahead))
        in_new.append((b, b_end + ahead))
    return in_old, in_new


def _rest_of_word(text: str, neighbours: str) -> int:
    """Return how many characters at the start of `text` make a word with one of `neighbours`."""
    found = _WORD.search(neighbours) and _WORD.match(text)
    return found.end() if found else 0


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
