"""What a diff shows beside whole lines: changes within a line, executable bits and folders."""

import json
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onceward.cli import config_admin
from onceward.config import Config
from onceward.config.bundle import Layout
from onceward.config.center import diffs

FLAGS = {f"flag_{n:03}": {"on": True} for n in range(450)}


def diff_of(old, new):
    return diffs.between(
        "app", Config(1, "", {"f": old.encode()}), Config(2, "", {"f": new.encode()})
    )


def shown(file, sign, kinds=("plain", "marked", "gap")):
    indexes = [n for n, line in enumerate(file.lines) if line[0] == sign]
    return [text for n in indexes for kind, text in diffs.pieces(file, n) if kind in kinds]


def marked(old, new):
    (file,) = diff_of(old, new).files
    return shown(file, "-", ["marked"]), shown(file, "+", ["marked"])


@pytest.mark.parametrize("places", [[300], [0, 200, 449]])
def test_each_change_in_a_long_line_is_shown_with_its_key(places):
    new = FLAGS | {f"flag_{n:03}": {"on": False} for n in places}
    pair = json.dumps(FLAGS), json.dumps(new)
    assert marked(*pair) == (["true"] * len(places), ["false"] * len(places))
    line = "".join(shown(diff_of(*pair).files[0], "+"))
    assert len(line) < 1000 < 11_000 < len(pair[1])
    assert [n for n in places if f'"flag_{n:03}": {{"on": false}}' in line] == places


def test_changes_are_found_in_a_line_with_no_unique_word():
    new = [0] * 9000
    new[10], new[4000], new[8000] = 1, 1, 1
    assert marked(str([0] * 9000), str(new)) == (["0"] * 3, ["1"] * 3)


def test_a_record_among_similar_ones_is_one_insertion():
    old = [{"id": n, "enabled": True, "share": 100} for n in range(0, 600, 2)]
    removed, added = marked(str(old), str([*old[:50], old[0] | {"id": 99}, *old[50:-1], {}]))
    assert (removed[0], len(added), "99" in added[0]) == ("", 2, True)


def test_a_long_line_is_marked_when_lines_around_it_change_too():
    old = json.dumps(FLAGS)
    new = old.replace('300": {"on": true', '300": {"on": null')
    assert marked(f"{old}\n", f"// new\n{new}\n")[0][-1] == "true"


words = st.lists(st.sampled_from(["a", "b", " ", ",", "\n", "é1", "0," * 9, "true"]), max_size=40)


@given(words.map("".join), words.map("".join))
def test_what_is_not_marked_is_equal_on_both_sides(old, new):
    def unmarked(text, spans):
        assert spans == sorted(spans)
        return [letter for n, letter in enumerate(text) if not any(a <= n < b for a, b in spans)]

    removed, added = diffs._Marker().changes([old], [new])
    assert bool(removed) == bool(added) == (old != new)
    assert unmarked(old, removed) == unmarked(new, added)
    for file in diff_of(old, new).files:
        for n, line in enumerate(file.lines):
            assert "".join(text for _, text in diffs.pieces(file, n)) == line


@pytest.mark.parametrize("size", [2000, 20_000])
def test_the_steps_grow_no_faster_than_the_line(size):
    choose = random.Random(size).choices
    old, marker = "".join(choose("01,", k=size)), diffs._Marker()
    marker.changes([old], ["".join(choose("01,", k=size))])
    assert 0 < diffs._MAX_MARKING_STEPS - marker._steps_left < 5 * size


def test_with_no_steps_left_the_first_and_last_change_are_still_shown(monkeypatch):
    monkeypatch.setattr(diffs, "_MAX_MARKING_STEPS", 0)
    same = " x" * 50_000
    removed, added = marked(f"{same} one{same} two{same}", f"{same} six{same} ten{same}")
    assert (removed[0][:3], removed[-1][-3:], added[0][:3]) == ("one", "two", "six")


def test_the_command_marks_on_a_terminal_and_keeps_lines_whole_in_a_pipe(capsys, monkeypatch):
    new = json.dumps(FLAGS | {"flag_300": {"on": False}})
    diff = diff_of(json.dumps(FLAGS), new)
    config_admin.print_diff(diff)
    assert f"\n+{new}\n" in capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    config_admin.print_diff(diff)
    said = capsys.readouterr().out
    assert ("\x1b[7m" in said.partition("false")[0][-15:], len(said) < 2000) == (True, True)


def test_executable_bits_and_empty_folders_are_changes(capsys):
    files = {"on": b"\0", "off": b"x\n", "same": b""}
    old = Config(1, "", files, Layout.of(["off", "same"], ["gone", "filled", "kept"]))
    new = Config(2, "", files | {"filled/f": b""}, Layout.of(["on", "same"], ["kept", "logs"]))
    config_admin.print_diff(diffs.between("app", old, new))
    assert capsys.readouterr().out.splitlines() == [
        "--- /dev/null",
        "+++ 2/filled/f",
        "Deleted 1/gone/: an empty folder",
        "Added 2/logs/: an empty folder",
        "Changed 2/off: no longer executable",
        "Changed 2/on: now executable",
    ]
