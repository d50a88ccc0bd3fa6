"""When two request bodies are the same."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onceward.http.content import of_body
from onceward.http.spool import Spool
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
    assert form_of(b"anything", b"multipart/form-data")[0] == "bytes"
