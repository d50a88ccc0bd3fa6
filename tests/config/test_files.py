"""What may be published, how it is checked, and how it is patched and compared."""

import contextlib
import gzip
import hashlib
import json
import os
import random
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from onceward import InvalidConfig
from onceward.cli import app
from onceward.cli.config_files import read_files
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
    "package.json": '{"//": 1, "//": 2, "a": {"a": "a"}, "b": [{"a": 1}, {"a": "\\"a\\":"}]}',
    "tsconfig.app.json": '// a\n{"a": ["//", "/*", ",]",], /* "b\n */ "b": 1, // c\n}// d',
    ".vscode/settings.json": "// nothing yet\n",
    ".devcontainer/go/devcontainer.json": "{/**/}",
    "appsettings.Production.json": "[1,]",
    ".eslintrc.json": "[1,]",
    "a.jsonc": "[1,]",
    "keys.yaml": (
        'a: &a {k: k}\n1: x\n"1": x\n<<: *a\n<<: *a\nb: [k, k, {k: 1}, {k: 1}]\n'
        '"\\ud83d\\ude00": x\n"\\ud83d\\udf00": x\n---\na: "{{ x }}"\n'
    ),
    "azure.yml": (
        "a:\n  ${{ if b }}:\n    c: 1\n  ${{ else }}:\n    c: 2\n"
        "  ${{ if d }}:\n    e: 1\n  ${{ else }}:\n    e: 2\n"
    ),
    "rails.yml": "order: [:day, :month,\n  :year]\nb: {c: :d, :e: 1}\n",
    "dots.toml": f'a = "{"." * 300}" # {"." * 300}\nb = [{"1.5," * 300}]\n',
}


def check(files):
    return checks.check(files, {path: Path(path) for path in files})


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_pass_as_editors_save_them(encoding, ending):
    files = {path: text.replace("\n", ending).encode(encoding) for path, text in GOOD.items()}
    assert check(files) == {}


@pytest.mark.parametrize(
    ("path", "content", "said"),
    [
        ("a.json", b'{\n"a": 1,\n"b": s3cret\n}', "line 3: it is not valid JSON"),
        ("a.json", b"", "line 1: it is not valid JSON .it is empty"),
        ("a.json", b'{"s3cret": 1\n"b": 2}', "line 2: .*a comma or a closing bracket"),
        ("a.json", b'{\n// s3cret\n"a": 1}', "line 2: .*it has a comment"),
        ("a.json", b'{"a": 1,\n"s3cret": 2,\n\n}', "line 2: .*a trailing comma"),
        ("a.json", b"{\n's3cret': 1}", "line 2: .*double quotes"),
        ("a.json", b'{\n"a": "C:\\s3cret"}', "line 2: .*a backslash"),
        ("a.json", b'{\n"a": ["s3cret",\n\n', "line 2: .*ends too soon"),
        ("a.json", b'{\n"a": {{ s3cret }}\n}', "line 2: it has a template tag"),
        ("a.json", b"<!DOCTYPE html>s3cret", "it is HTML"),
        ("a.json", b"version https://git-lfs s3cret", "Git LFS pointer"),
        ("a.json", b"[\n1,\n>>>>>>> s3cret\n]", "line 3: it has a merge conflict"),
        ("a.json", b'{"s3cret": {"}": 1},\n"s3cre\\u0074": 2}', "line 2: a key is .*line 1"),
        ("a.jsonc", b'/*\n*/{"s3cret": 1,\n"s3cret": 2,}', "line 3: a key is .*line 2"),
        ("tsconfig.json", b'/*\n*/{"a": 1\n"s3cret": 2}', "line 3: it is not valid JSONC"),
        ("a.jsonc", b"{}\n/* s3cret", "line 2: .*a comment starts with"),
        *(("a.jsonc", text, "not valid JSONC") for text in (b"[,]", b"[1,,]", b"[1/**/2]")),
        ("a.yml", b"a:\n  s3cret: [1]\n  b: 2\n  's3cret': 3", "line 4: a key is .*line 2"),
        ("a.yml", b"&k s3cret: 1\n*k : 2", "line 2: a key is repeated"),
        ("a.yml", b"{1: s3cret, 1: b}", "line 1: a key is repeated"),
        ("a.yml", b"<<<<<<< a\n- s3cret\n=======\n- b\n>>>>>>> b\n", "line 1: .*merge conflict"),
        ("a.yml", b"#\xe9\n<<<<<<< a\n=======\n>>>>>>> s3cret\n", "line 2: .*merge conflict"),
        ("a.yml", b'{\n\t"a": "s3cret"\n\t"b": 1\n}', "line 3: .*a comma"),
        ("a.yml", b"```yaml\ns3cret: 1\n```", "line 1: .*Markdown"),
        ("a.yml", b"a: 1\ns3cret\n\nb: 2\n", "line 2: .*no colon"),
        ("a.yml", b"a:\n  - b\n s3cret: 1\n", "line 3: .*indentation"),
        ("a.yml", b'a: "{{ x }}"\nb: |\n  {{ end }}\n  c\nd: s3cret: 1', "line 5: .*a colon"),
        ("a.yml", b'a: "{{ x }}"\na: ${s3cret}\n', "line 2: a key is repeated"),
        ("a.toml", b"s3cret = 1\ns3cret = [\n'[',\n]\n", "line 2: a key is repeated"),
        ("a.toml", b"a = [\n{s3cret = 1, s3cret = 2}]\n", "line 2: a key is repeated"),
        ("a.toml", b"a = 1\nb = s3cret\n", "line 2: .*lacks its quotes"),
        ("a.toml", b"'s3cret'." * 1000 + b"a = 1", "nested too deeply"),
        ("a.toml", "a = 1\ns3cret =\xa02".encode(), "line 2 has a no-break space"),
        ("a.toml", b"a = 1\rs3cret = 2\r", "bare CR"),
        ("a.TOML", b'\ns3cret = "\xe9"', "line 2: it is not UTF-8"),
        ("a.json", '{\n"s3cret": "表'.encode()[:-1], "line 2: .*cut short"),
        ("a.yaml", "a: 名\ns3cret: 表".encode()[:-1] + b"\n", "line 2: .*cut short"),
        ("a.toml", 's3cret = "表'.encode()[:-1], "line 1: .*cut short"),
        ("a.yaml", "s3cret: 1".encode("utf-16")[:-1], "cut short"),
        ("a.yaml", b"\xef\xbb\xbfs3cret: \xe9\n", "line 1: .*byte order mark"),
        *((f"a.{kind}", gzip.compress(b"s3cret"), "gzip") for kind in ("json", "yaml", "toml")),
        *((f"a.{kind}", bytes(size), "NUL") for kind in ("json", "yml") for size in (7, 8)),
        ("a.yaml", "s3cret: 表\n".encode("gbk") + bytes(9), "line 2: .*NUL"),
        ("a.yaml", b"{{ if a }}\ns3cret: 1\n" + bytes(9), "line 3: .*NUL"),
        ("a.yaml", b"\x89PNG\r\n\x1a\n\x01s3cret", "binary"),
        ("a.toml", b'a = "${A}"\nb = s3cret\n', "line 2: .*lacks its quotes"),
        ("a.yml", b"a:\n  :s3cret: 1\n  :s3cret: 2\n", "line 3: a key is repeated"),
        ("a.yaml", "s3cret: café".encode("latin-1"), "cut short or is not UTF-8"),
        ("a.yml", b"#@ load('a')\ns3cret: [\n", "not valid YAML"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.yml", b"a: 1\nb: 2\n\ts3cret: 3\n", "line 3: it is not valid YAML.*a tab"),
        (
            "a.yml",
            b"a: 1\nb: 's3cret\nc: 3\n",
            "line 3: it is not valid YAML, in what begins at line 2",
        ),
        ("a.yaml", b"a: 1\nb: *s3cret\n", "line 2: this YAML alias"),
        ("a.yaml", b"a: 1\nb: s3cret\1\n", "line 2: YAML does not allow"),
        ("a.yaml", b"[\n" * 500, "nested too deeply"),
        ("a.yaml", b"a: !%ed%a0%80 s3cret", "YAML"),
        ("a.toml", b"[s3cret]\na = 1\n[s3cret]\n", "line 3: a key is repeated"),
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


def test_the_layout_has_the_owners_executable_bit_and_the_empty_folders(tmp_path):
    write(tmp_path, {"bin/run": "", "bin/others": "", "module/.git/HEAD": ""})
    (tmp_path / "bin/run").chmod(0o700)
    (tmp_path / "bin/others").chmod(0o655)
    (tmp_path / "var/log").mkdir(parents=True)
    sources = Sources([tmp_path])
    assert sources.layout == bundle.Layout.of(["bin/run"], ["module", "var/log"])
    assert not sources.names_files
    assert Sources([tmp_path / "var", tmp_path / "bin/run"]).names_files


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [
        ("a.yaml", "名: 表\n".encode("gbk"), "not UTF-8"),
        ("a.json", '{"a": "表"}'.encode("shift_jis"), "not UTF-8"),
        ("a.yaml", b"{{- if .a }}\na: 1\n{{- else }}\na: 2\n{{- end }}\n", "template"),
        ("a.yaml", b'a: "{{ include "b" . }}"\n', "template"),
        ("a.yaml", b"a:\r\n{% for b in c %}\r\n  - {{ b }}\r\n{% endfor %}\r\n", "template"),
        ("a.yaml", b"{{/*\na: {{ b }}\n*/}}\n", "template"),
        ("a.yaml", b"a: <%= b ? 1 : 2 %>\n", "template"),
        ("a.yaml", b"version: @project.version@\n", "template"),
        ("a.yaml", "name: café\n".encode("latin-1"), "not UTF-8"),
        ("a.yaml", b"#@ if a:\nb: 1\n#@ else:\nb: 2\n#@ end\n", "template"),
        ("a.toml", b"port = ${PORT}\nretries = ${RETRIES:-3}\ndebug = $DEBUG\n", "template"),
        ("templates/a.json", b'{"port": {{ port }}}', "template"),
    ],
)
def test_a_file_that_cannot_be_judged_passes_with_the_reason(path, content, reason):
    assert check({path: content}) == {reason: [Path(path)]}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Run the command until it has read its files, and return them and what it printed."""

    def read_and_stop(*args, **options):
        sent.append(read_files(*args, **options))
        raise typer.Exit

    sent = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onceward.cli.config.read_files", read_and_stop)

    def run(line):
        result = CliRunner().invoke(app, ["config", "publish", *line.split()])
        if result.exception:
            raise InvalidConfig(result.output + str(result.exception))
        return sent.pop().files, result.output

    return run


def test_a_charts_templates_are_named_briefly_and_its_values_are_checked(publish):
    templates = {f"templates/{n:03}.yaml": "a: {{ .b }}" for n in range(300)}
    write(Path("c"), {"Chart.yaml": "", **templates})
    (line,) = publish("app c")[1].splitlines()
    assert re.fullmatch(r"Not checked .template.: c/templates/000.yaml, .{,99} and 295 more", line)
    write(Path("c"), {"values.yaml": "a: ["})
    with pytest.raises(InvalidConfig, match=r"--no-check=c/values\.yaml skips"):
        publish("app c")


def test_a_file_named_alone_is_still_known_by_its_folder(publish):
    write(Path(".vscode"), {"settings.json": "[1,]"})
    assert publish("app .vscode/settings.json") == ({"settings.json": b"[1,]"}, "")


def test_a_link_to_dev_null_is_an_empty_file(publish):
    write(Path("src"), {"a": "1"})
    Path("src/b.json").symlink_to(os.devnull)
    Path("src/c").symlink_to("b.json")
    assert publish("app src") == ({"a": b"1", "b.json": b"", "c": b""}, "")
    assert publish("app src/b.json") == ({"b.json": b""}, "")


BROKEN = {"sub/t.json": "{", "sub/u.json": "{", "other.yml": "["}


@pytest.mark.parametrize(
    "line",
    [
        "app src --no-check",
        "app --no-check src",
        "--no-check app src",
        "app --no-check -- src",
        "app --no-check -m hi src",
        "app src --no-check=sub --no-check",
    ],
)
def test_a_bare_no_check_skips_every_file_wherever_it_stands(publish, line):
    write(Path("src"), BROKEN)
    assert publish(line)[0].keys() == BROKEN.keys()


def test_paths_after_a_bare_no_check_are_still_published(publish):
    write(Path(), {"a.json": "{", "src/sub/b.json": "{"})
    assert set(publish("app a.json --no-check src")[0]) == {"a.json", "sub/b.json"}
    assert set(publish("app --no-check src src/sub/b.json")[0]) == {"b.json", "sub/b.json"}
    write(Path(), {"sub/b.json": "{"})
    with pytest.raises(InvalidConfig, match=r"write --no-check=sub/b\.json"):
        publish("app src --no-check sub/b.json")


def test_no_check_as_a_message_or_a_path_is_left_as_it_is():
    command = typer.main.get_command(app).commands["config"].commands["publish"]
    given = command.make_context("publish", ["app", "-m", "--no-check", "--", "--no-check"]).params
    assert (given["message"], *map(str, given["paths"])) == ("--no-check", "--no-check")


@pytest.mark.parametrize(
    "line",
    [
        "app src --no-check=sub/t.json --no-check=./src/sub/u.json",
        "app src --no-check=sub/",
        "app src --no-check=src/sub",
        "app src --no-check=*.json",
        "app src --no-check=src/**/sub/?.json",
        "app src --no-check src/sub/t.json src/sub/u.json",
        "app src --no-check sub/t.json --no-check src/sub/u.json",
        "app src --no-check sub/*",
        "app --no-check src/sub src",
    ],
)
def test_no_check_skips_only_the_files_that_it_names(publish, line):
    write(Path("src"), BROKEN)
    with pytest.raises(InvalidConfig, match=r"(?m)^src/other.yml[^;]*Nothing was"):
        publish(line)
    Path("src/other.yml").write_text("[]")
    assert publish(line)[0].keys() == BROKEN.keys()


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("=t.json", "did you mean --no-check=sub/t.json"),
        ("=*.toml", "names no file"),
        ("=", "names no file"),
        (" typo", "names no file"),
    ],
)
def test_a_no_check_that_names_nothing_is_an_error(publish, option, said):
    write(Path("src"), BROKEN)
    with pytest.raises(InvalidConfig, match=said):
        publish(f"app src --no-check{option}")


def swap(volume, number, files, *, links=True):
    """Write a generation as the kubelet does. Without `links`, the visible ones lag behind."""
    write(volume / (name := f"..2027_01_02_03_04_05.{number}"), files)
    old = (volume / "..data").resolve()
    (volume / "..data_tmp").symlink_to(name)
    (volume / "..data_tmp").replace(volume / "..data")
    for top in {path.split("/")[0] for path in files if links} - set(os.listdir(volume)):
        (volume / top).symlink_to(f"..data/{top}")
    if number:
        shutil.rmtree(old)


def test_a_kubernetes_volume_is_published_once_though_its_links_lag(tmp_path):
    (volume := tmp_path / "cm").mkdir()
    swap(volume, 0, {"a": "0", "gone": "0", "deep/er/b": "0"})
    swap(volume, 1, {"a": "1", "new": "1", "deep/er/b": "1"}, links=False)
    sources = Sources([tmp_path])
    assert sources.files == {"cm/a": b"1", "cm/new": b"1", "cm/deep/er/b": b"1"}
    assert (sources.layout, sources.origins["cm/a"]) == (bundle.NO_LAYOUT, volume / "a")
    assert Sources([volume / "deep"]).files == {"er/b": b"1"}


@pytest.mark.parametrize("paths", [["."], ["a", "deep", "z"], ["a", "z"]], ids=str)
@pytest.mark.parametrize("swaps", [1, 2, pytest.param(1000, marks=pytest.mark.thorough)])
def test_a_volume_that_is_swapped_while_it_is_read_gives_one_generation(
    tmp_path, monkeypatch, paths, swaps
):
    def read_and_swap(file):
        data = read(file)
        if number := next(numbers, None):
            swap(tmp_path, number, dict.fromkeys(keys, str(number)))
        return data

    keys, read, numbers = ["a", "deep/b", "z"], Path.read_bytes, iter(range(1, swaps + 1))
    swap(tmp_path, 0, dict.fromkeys(keys, "0"))
    monkeypatch.setattr(Path, "read_bytes", read_and_swap)
    if swaps > 2:
        with pytest.raises(InvalidConfig, match="keeps changing"):
            Sources([tmp_path / path for path in paths])
    else:
        files = Sources([tmp_path / path for path in paths]).files
        assert list(files.values()) == [b"%d" % swaps] * (2 if len(paths) == 2 else 3)


def test_a_data_link_that_leaves_the_folder_is_not_followed(tmp_path):
    write(tmp_path, {"outside/secret": "s", "conf/a": "1"})
    (tmp_path / "conf/..data").symlink_to("../outside")
    assert Sources([tmp_path / "conf"]).files == {"a": b"1"}


@pytest.mark.thorough
def test_an_agents_folder_gives_its_live_version_and_the_nodes_own_files(edge):
    edge.publish({"a": "1", "sub/b": "1"})
    agent = edge.agent()
    edge.publish({"a": "2", "sub/b": "2"}, "--wait")
    write(agent.dir, {"sub/own": "o"})
    (agent.dir / "next").mkdir()
    (agent.dir / "next/c").symlink_to("../.onceward/current/next/c")
    sources = Sources([agent.dir])
    assert sources.files == {"a": b"2", "sub/b": b"2", "sub/own": b"o"}
    assert sources.layout == bundle.NO_LAYOUT
    assert Sources([agent.dir / "sub"]).files == {"b": b"2", "own": b"o"}


def bind_socket(folder):
    with socket.socket(socket.AF_UNIX) as listener, contextlib.chdir(folder):
        listener.bind("s")


def sparse(folder):
    with open(folder / "huge", "wb") as file:
        file.truncate(1 << 40)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda folder: (folder / "a").unlink(), "no files"),
        (lambda folder: os.mkfifo(folder / "pipe"), "pipe is a pipe"),
        (bind_socket, "s is a socket"),
        (
            lambda folder: (folder / "b").symlink_to("../nothing"),
            "b is a link that leads to nothing",
        ),
        (lambda folder: (folder / "b").symlink_to("b"), "b is a link that leads in a loop"),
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
