"""What may be published, how it is checked, and how it is patched and compared."""

import hashlib
import json
import os
import random
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onceward import InvalidConfig
from onceward.config import Config, bundle, patches, wire
from onceward.config.center import diffs
from onceward.config.publishing import checks
from onceward.config.publishing.sources import Sources
from tests.support.edge import write

GOOD = {
    "a.json": '{\n\t"név": [1e999, ' + "9" * 5000 + ', "\\ud83d\\ude00"]\n}\n',
    "a.yaml": (
        "%YAML 1.2\n---\nnév: &a {k: 😀}\nb:\n  <<: *a\n  ref: !Ref x\n  when: 2026-13-45\n"
        "  ? [complex]\n  : =\n  code: !!python/object/apply:os.abort []\n---\n- second\n...\n"
    ),
    "json.yml": '{\n\t"a": [\n\t\t"\\ud83d\\ude00", "a\\/b"\n\t]\n}\n',
    "a.TOML": '# név\n[a]\nb = """\nx"""\n',
    "empty.yml": "# nothing yet\n",
    "empty.toml": "",
    "not-checked.conf": "{",
    "._a.json": "\0\5\x16\7",
}


def check(files):
    checks.check(files, {path: path for path in files})


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_pass_as_editors_save_them(encoding, ending):
    files = {path: text.replace("\n", ending).encode(encoding) for path, text in GOOD.items()}
    assert check(files) is None


@pytest.mark.parametrize(
    ("path", "content", "said"),
    [
        ("a.json", b'{\n"a": 1,\n"b": s3cret\n}', "line 3: it is not valid JSON"),
        ("a.json", b"", "line 1: it is not valid JSON .it is empty"),
        ("a.json", b'{"s3cret": 1\n"b": 2}', "line 2: .*expecting ',' delimiter"),
        ("a.toml", "a = 1\ns3cret =\xa02".encode(), "line 2 has a no-break space"),
        ("a.toml", b"a = 1\rs3cret = 2\r", "bare CR"),
        ("a.JSON", b'{\n"s3cret": "\xe9"}', "line 2: it is not Unicode"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.yml", b"a: 1\nb: 2\n\ts3cret: 3\n", "line 3: it is not valid YAML"),
        (
            "a.yml",
            b"a: 1\nb: 's3cret\nc: 3\n",
            "line 3: it is not valid YAML, in what begins at line 2",
        ),
        ("a.yaml", b"a: 1\nb: *s3cret\n", "line 2: this YAML alias"),
        ("a.yaml", b"a: 1\nb: s3cret\0\n", "line 2: YAML does not allow"),
        ("a.yaml", b"[\n" * 500, "nested too deeply"),
        ("a.yaml", b"a: !%ed%a0%80 s3cret", "YAML"),
        ("a.toml", b"[s3cret]\na = 1\n[s3cret]\n", "line 3: it is not valid TOML"),
        ("a.toml", b"a = 1\nb = [\n's3cret',\n", "line 3: it is not valid TOML"),
        ("a.toml", b"a = " + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_line_and_never_the_text(path, content, said):
    with pytest.raises(InvalidConfig, match=f"^{path}.*{said}") as caught:
        check({path: content})
    assert "s3cret" not in str(caught.value)


def test_a_folder_gives_its_files_and_a_file_its_base_name(tmp_path):
    folder = write(tmp_path / "conf", {".env": "e", "available/site": "s", ".git/config": "g"})
    (folder / "enabled").symlink_to("available")
    (folder / ".#site").symlink_to("user@host.1234")
    (folder / "empty").mkdir()
    single = write(tmp_path / "other", {"deep/one": "1"}) / "deep/one"
    sources = Sources([folder, single, single])
    assert sources.files == {
        ".env": b"e",
        "available/site": b"s",
        "enabled/site": b"s",
        "one": b"1",
    }
    assert [path.name for path in sources.left_out] == [".#site", ".git"]


def sparse(folder):
    with open(folder / "huge", "wb") as file:
        file.truncate(1 << 40)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda folder: (folder / "a").unlink(), "no files"),
        (lambda folder: os.mkfifo(folder / "pipe"), "neither a file nor a folder"),
        (lambda folder: (folder / "b").symlink_to("nothing"), "cannot read .*b: No such file"),
        (lambda folder: (folder / "b").symlink_to("b"), "cannot read .*b: Too many"),
        (lambda folder: (folder / "b").symlink_to("."), "a folder that it is in"),
        (lambda folder: (folder / "b").symlink_to(__file__), "--follow-links"),
        (lambda folder: (folder / "a\nb").touch(), "control character"),
        (lambda folder: (folder / os.fsdecode(b"\xe9")).touch(), "not UTF-8"),
        (sparse, "limit is 32 MiB"),
    ],
)
def test_what_cannot_be_published(tmp_path, prepare, cause):
    prepare(folder := write(tmp_path / "conf", {"a": "1"}))
    with pytest.raises(InvalidConfig, match=cause):
        Sources([folder])


def test_two_files_cannot_share_a_path_and_links_are_followed_on_request(tmp_path):
    first, second = (write(tmp_path / name, {"a": name}) for name in "xy")
    with pytest.raises(InvalidConfig, match="would both be published as a"):
        Sources([first, second / "a"])
    (first / "out").symlink_to(second)
    assert Sources([first], follow_links=True).files == {"a": b"x", "out/a": b"y"}


@pytest.mark.parametrize(
    "paths",
    [
        *([path] for path in ("", "/a", "a/", "a//b", "./a", "../a", "a/../../b", "a\0")),
        *([path] for path in (".onceward", ".ONCEWARD/x", "x" * 256, "a/" * 40 + "a")),
        ["/".join(["x" * 200] * 6)],
        ["a", "a/b/c"],
        list(map(str, range(10_001))),
    ],
    ids=lambda paths: ascii(paths[0][:20]),
)
def test_paths_that_are_refused(paths):
    with pytest.raises(InvalidConfig):
        bundle.check(dict.fromkeys(paths, b""))


def test_the_hash_is_that_of_sha256sums_output(tmp_path):
    files = {"b": b"1", "a/é": b"", "a.b": b"2", "B c": b"3"}
    listing = subprocess.check_output(["sha256sum", *sorted(files)], cwd=write(tmp_path, files))
    assert bundle.hash_of(files) == hashlib.sha256(listing).hexdigest()


blocks = st.lists(
    st.sampled_from([b"", b"x", b"\n" * 40, *(bytes(range(n, n + 50)) for n in (0, 9, 90))])
)


@given(blocks.map(b"".join), blocks.map(b"".join))
def test_a_patch_makes_the_new_content(old, new):
    assert patches.apply(old, patches.make(old, new), len(new)) == new


def test_a_patch_cannot_grow_past_the_limit():
    with pytest.raises(InvalidConfig, match="too large"):
        patches.apply(b"x" * 1000, [(0, 1000)] * 10, 5000)


def a_megabyte(kind):
    rows = [{"id": n, "host": f"10.0.{n % 7}.1", "weight": 1, "on": True} for n in range(20_000)]
    return {
        "lines": json.dumps(rows, indent=1).encode(),
        "one line": json.dumps(rows).encode(),
        "all alike": b"allow all;\n" * 100_000,
        "binary": random.Random(1).randbytes(1_000_000),
    }[kind][:1_000_000]


@pytest.mark.parametrize("kind", ["lines", "one line", "all alike", "binary"])
@pytest.mark.parametrize("places", [[0], [500_000], [999_990], range(7, 10**6, 20_000)], ids=str)
@pytest.mark.parametrize("cut", [0, 20], ids=["inserted", "replaced"])
@pytest.mark.thorough("inserted")
def test_small_changes_in_a_megabyte_move_under_two_percent(kind, places, cut):
    old = a_megabyte(kind)
    new = bytearray(old)
    for place in reversed(places):
        new[place : place + cut] = b"deny 192.0.2.1;\n"
    before, after = (Config(1, bundle.hash_of(f := {"f": bytes(x)}), f) for x in (old, new))
    sent = wire.encode(wire.update_to(after, "", before))
    assert len(sent) < len(old) * 0.02
    assert wire.result_of(wire.read_update(sent), before.files).files == after.files


texts = st.lists(st.sampled_from(["a\n", "b\n", "c\r\n", "d\n", "e\n", "\n", "f"]), max_size=30)


@given(texts.map("".join), texts.map("".join))
def test_a_diff_leads_from_the_old_text_to_the_new(old, new):
    changed = diffs.between("app", *(Config(1, "", {"f": text.encode()}) for text in (old, new)))
    assert bool(changed.files) == (old != new)
    source, made, at = re.findall(r"[^\n]*\n|.+", old), [], 0
    hunks = "".join(f"{line}\n" for file in changed.files for line in file.lines)
    for line in re.findall(r"[^\n]*\n(?:\\.*\n)?", hunks):
        line = line.replace("\n\\ No newline at end of file\n", "")
        if header := re.match(r"@@ -(\d+),(\d+)", line):
            start = int(header[1]) - (header[2] != "0")
            made, at = made + source[at:start], start
            continue
        if line[0] != "+":
            assert source[at] == line[1:]
            at += 1
        made += [line[1:]] * (line[0] != "-")
    assert "".join(made + source[at:]) == new


def test_a_diff_of_many_scattered_changes_shows_only_those():
    old = [f"line {n}\n}}\n" for n in range(50_000)]
    new = [f"other {n}\n}}\n" if n % 10 == 0 else line for n, line in enumerate(old)]
    pair = (Config(1, "", {"f": "".join(text).encode()}) for text in (old, new))
    (file,) = diffs.between("app", *pair).files
    assert sum(line[0] in "+-" for line in file.lines) == 10_000


def test_a_diff_of_a_huge_file_shows_one_change_and_declines_to_search_all_of_it():
    def diff(new):
        return diffs.between("app", Config(1, "", {"f": old}), Config(2, "", {"f": new})).files[0]

    old = b"".join(b"%d\n" % n for n in range(300_000))
    context = [[f" {n}" for n in range(first, first + 3)] for first in (4997, 5001)]
    wanted = ["@@ -4998,7 +4998,7 @@", *context[0], "-5000", "+x", *context[1]]
    assert diff(old.replace(b"\n5000\n", b"\nx\n")).lines == wanted
    assert diff(b"x" + old + b"x").omitted == "too large"
