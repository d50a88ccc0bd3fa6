"""When two request bodies are the same."""

import json
import tracemalloc
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onceward.http import content
from onceward.http.content import Spool, of_body, of_body_in_0_5, of_fields
from onceward.keys.identity import digest

JSON, FORM = b"application/json", b"application/x-www-form-urlencoded"


def form_of(body, content_type=JSON, piece=1 << 30):
    spool = Spool()
    for start in range(0, len(body), piece):
        spool.write(body[start : start + piece])
    try:
        form = of_body(content_type, spool)
        return form[0], digest(form)
    finally:
        spool.close()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (b'{"a":1,"b":2}', b' {\r\n"b" : 2, "a" : 1 }\n'),
        (b"[1, 100, 0, 0.5]", b"[1.0, 1e2, -0.0, 50E-2]"),
        (b'"\\u00e9\\u003A\\/"', '"é:/"'.encode()),
        (b'["\\\\u003a", 1]', b'["\\\\u003a",1]'),
        (b"123456789012345678901234567890", b"123456789012345678901234567890.0"),
    ],
)
def test_equal_json(one, other):
    assert form_of(one) == form_of(other, b"Application/JSON; charset=utf-8")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (b"1", b"true"),
        (b"1", b'"1"'),
        (b"0.1", b"0.10000000000000000001"),
        (b"9007199254740993", b"9007199254740992.0"),
        (b"1e400", b"2e400"),
        (b"[1,2]", b"[2,1]"),
        (b'{"a":null}', b"{}"),
        (b'{"a":1,"a":2}', b'{"a":2}'),
        (b'{"a":1,"a":"\\u003a"}', b'{"a":":"}'),
    ],
)
def test_different_json(one, other):
    assert form_of(one) != form_of(other)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"a":',
        b"\xff\xfe",
        b'"\\ud800"',
        b"1e99999999999999999999",
        b"9" * 5000,
        b"[" * 150 + b"]" * 150,
        b"[" * 1_000_000 + b"]" * 1_000_000,
        b'{"a":' * 100_000,
    ],
    ids=range(9),
)
def test_malformed_or_deep_json_is_compared_as_bytes(body):
    assert form_of(body)[0] == "bytes"
    assert form_of(body) == form_of(body, piece=70_000) != form_of(body + b" ")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(':\\ua03"é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(":ab\\"), inner),
    max_leaves=10,
)


@given(VALUES, VALUES)
def test_json_is_compared_by_value(one, other):
    def plain(value):
        return json.dumps(value, sort_keys=True).encode()

    spaced = json.dumps(one, indent=1, ensure_ascii=False).encode()
    assert form_of(spaced) == form_of(plain(one))
    assert (form_of(plain(one)) == form_of(plain(other))) == (plain(one) == plain(other))


@given(VALUES)
def test_json_in_pieces_is_rewritten_as_it_would_be_whole(value):
    text = json.dumps([value, {"b": [value, 1.5], "a": value}], indent=1).encode()
    whole = content.rewrite_json(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(content, "JSON_PIECE", 8)
        assert content.rewrite_large_json(text) == whole


@given(st.decimals(-(10**15), 10**15, places=6), st.decimals(-(10**15), 10**15, places=6))
def test_numbers_are_compared_by_value(one, other):
    spellings = [f"{one:f}", f"{one:e}", f"{one.normalize():f}", f"{one.normalize():E}"]
    (form,) = {form_of(text.encode()) for text in spellings}
    assert (form == form_of(f"{other:f}".encode())) == (one == other)


def test_a_large_body_is_still_compared_by_content():
    lines = [{"sku": f"é-{n}", "price": n / 4, "tags": [n]} for n in range(60_000)]
    order = {"lines": lines, "id": 1}
    form = form_of(json.dumps(order).encode())
    respelt = json.dumps(order, sort_keys=True, indent=1, ensure_ascii=False).replace(".5", ".50")
    assert form == form_of(respelt.encode())
    lines[-1]["tags"] = [0]
    assert form != form_of(json.dumps(order).encode())
    assert form_of(b'{"a":1,"a":%b}' % json.dumps(lines).encode())[0] == "bytes"


def test_past_the_limits_whitespace_and_the_outer_order_still_do_not_count():
    numbers = b"0.5," * 1_000_000
    form = form_of(b'{"b":[%b1],"a":1}' % numbers)
    assert form == form_of(b'{"a": 1, "b": [%b1]}' % numbers.replace(b",", b", "))
    assert form != form_of(b'{"b":[%b2],"a":1}' % numbers)


@pytest.mark.parametrize(
    ("content_type", "start", "item", "end"),
    [
        (JSON, b"[", b"[],", b"0]"),
        (JSON, b"[", b"0.5,", b"0]"),
        (JSON, '{"😀'.encode(), b"x", b'":0}'),
        (FORM, b"a=", b"%41b", b""),
        (FORM, b"a=", b"%", b""),
        (FORM, b"a=%41+", b"\\", b"%"),
    ],
)
def test_an_8_mb_body_takes_under_80_mb(content_type, start, item, end):
    body = start + item * (8_000_000 // len(item)) + end
    tracemalloc.start()
    try:
        form_of(body, content_type)
        assert tracemalloc.get_traced_memory()[1] < 80_000_000
    finally:
        tracemalloc.stop()


IN_0_5 = r"""
import pathlib, sys
from onceward.http.content import of_body
from onceward.http.content import Spool
from onceward.keys.identity import digest
for path in sys.argv[1:]:
    content_type, body = pathlib.Path(path).read_bytes().split(b"\n", 1)
    print(digest(of_body(content_type, Spool(body))).hex())
"""


def test_the_old_rule_gives_the_digests_of_0_5(released, tmp_path):
    long_header = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n\r\n' % (b"n" * 999)
    bodies = [
        (JSON, b'{"b": [12.340, 1e2, 0.5, 1e50], "a": "\\u00e9"}'),
        (JSON, b"[%b1]" % (b'{"b":0.5,"a":1},' * 20_000)),
        *((JSON, b"[" * n + b"1" + b"]" * n + b" " * 200) for n in (99, 100, 101)),
        *((JSON, b"[" * n + b"]" * n + b" " * 200) for n in (100, 101)),
        (JSON, b'{"a":1,"a":2}'),
        (FORM, b"b=%c3%A9+\\x41%&a&a=100%25%4"),
        (FORM, b"a=" + b"%" * 150_000),
        (b"multipart/form-data; boundary=b", long_header * 1100 + b"--b--"),
    ]
    paths = [tmp_path / str(number) for number in range(len(bodies))]
    for path, parts in zip(paths, bodies, strict=True):
        path.write_bytes(b"\n".join(parts))
    ours = [digest(of_body_in_0_5(kind, Spool(body))).hex() for kind, body in bodies]
    assert ours == released.python("-c", IN_0_5, *paths).split()


@given(st.lists(st.sampled_from([b"%", b"\\", b"x", b"4", b"F", b"+", b"\xe9", b"\n", b"%5c"])))
def test_escapes_are_read_as_urllib_reads_them(parts):
    value = b"".join(parts)
    assert of_fields(b"a=" + value) == [[b"a", unquote_to_bytes(value.replace(b"+", b" "))]]


def test_forms():
    assert form_of(b"a=1+2&b=%C3%A9", FORM) == form_of(b"b=%c3%a9&a=1%202", FORM)
    distinct = [
        b"a=1&a=2",
        b"a=2&a=1",
        b"a=1%26a=2",
        b"a=%ff",
        b"a=%fe",
        b"a=",
        b"",
        b"a=%2B",
        b"a=+",
    ]
    assert len({form_of(body, FORM) for body in distinct}) == len(distinct)
    assert form_of(b"a=1", FORM) != form_of(b"a=1", b"text/plain")


def multipart(boundary, *parts, end=b"--\r\n", piece=1 << 30):
    head = b'--%b\r\nContent-Disposition: form-data; name="%b"; filename="%b"\r\n\r\n%b\r\n'
    body = b"".join(head % (boundary, *part) for part in parts) + b"--" + boundary + end
    return form_of(body, b'multipart/form-data; boundary="%b"' % boundary, piece)


def test_multipart():
    scan, note = (b"scan", b"a.png", b"\r\n--o" * 400_000), (b"note", b"", b"hello")
    assert multipart(b"one", scan, note) == multipart(b"other", note, scan, piece=4099)
    distinct = [
        multipart(b"b", note),
        multipart(b"b", note, note),
        multipart(b"b", (b"note", b"", b"hellO")),
        multipart(b"b", (b"note", b"x", b"hello")),
        multipart(b"b", note, (b"note", b"", b"")),
        multipart(b"b", (b"note", b"", b""), note),
    ]
    assert len(set(distinct)) == len(distinct)
    assert multipart(b"b", note, end=b"\r\ncut")[0] == "bytes"
    assert multipart(b"b", *[note] * 10_001)[0] == "bytes"
    assert multipart(b"b", *[(b"n" * 999, b"", b"")] * 1100)[0] == "bytes"
    assert form_of(b"anything", b"multipart/form-data")[0] == "bytes"
