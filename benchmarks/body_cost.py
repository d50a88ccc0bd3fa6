"""What it costs to compare an 8 MB body by its content, for usual shapes and the worst ones."""

import itertools
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figures import Figure

TITLE = "Comparing an 8 MB body"
SIZE = 8_000_000
JSON, FORM = b"application/json", b"application/x-www-form-urlencoded"
MULTIPART = b"multipart/form-data; boundary=cut"
_PART = b'--cut\r\nContent-Disposition: form-data; name="f"%b\r\n\r\n%b\r\n'
_random = random.Random(1)


def filled(item, size=SIZE, start=b"[", between=b",", end=b"]"):
    """As many items as fit. Each `%d` in the item gets a random number."""
    if b"%d" not in item:
        return start + between.join([item] * (size // len(item + between))) + end
    holes = item.count(b"%d")
    items = (item % tuple(_random.choices(range(100_000, 999_999), k=holes)) for _ in range(size))
    count = size // (len(item + between) + 4 * holes)
    return start + between.join(itertools.islice(items, count)) + end


def padded(text):
    """With a string that brings it to full size, so that few values stay under the limits."""
    return b'["\xf0\x9f\x98\x80%b",%b]' % (b"x" * (SIZE - len(text)), text)


def members(count):
    return b"{%b}" % b",".join(b'"%d":0' % name for name in _random.sample(range(10**6), count))


ORDER_LINE = b'{"sku":"A-%d","price":12.34,"qty":2}'
SHAPES = {
    "order lines": lambda: (JSON, b'{"id":1,"lines":%b}' % filled(ORDER_LINE)),
    "floats": lambda: (JSON, filled(b"0.5")),
    "distinct floats": lambda: (JSON, filled(b"0.%d0")),
    "most decimals": lambda: (
        JSON,
        filled(b'{"f":%d.10,"e":"%d","d":%d,"c":%d,"b":%d,"a":%d,"z":%d}'),
    ),
    "most exponents": lambda: (JSON, padded(filled(b"1e-9", 4_200_000))),
    "long decimals": lambda: (JSON, filled(b"0.%d" + b"1" * 40)),
    "long integers": lambda: (JSON, filled(b"9" * 4000)),
    "longest cheap integers": lambda: (JSON, filled(b"9" * 299)),
    "one huge number": lambda: (JSON, b"9" * SIZE + b".0"),
    "empty lists": lambda: (JSON, filled(b"[]")),
    "most lists": lambda: (JSON, padded(filled(b"[" * 90 + b"]" * 90, 590_000))),
    "most elements": lambda: (JSON, b"[" * 4 + padded(filled(b"0", 1_690_000)) + b"]" * 4),
    "most objects": lambda: (JSON, filled(b'{"%d":{"%d":"a"},"%d":0,"%d":0,"%d":0}')),
    "most members": lambda: (JSON, filled(members(2800))),
    "large objects": lambda: (JSON, filled(members(49_000))),
    "one huge object": lambda: (JSON, members(720_000)),
    "one huge name": lambda: (JSON, b'{"\xf0\x9f\x98\x80%b":0}' % (b"x" * SIZE)),
    "long names": lambda: (
        JSON,
        filled(b'"\xf0\x9f\x98\x80%d' + b"x" * 9999 + b'":0', SIZE, b"{", b",", b"}"),
    ),
    "deep": lambda: (JSON, b"[" * (SIZE // 2) + b"]" * (SIZE // 2)),
    "deep and wide": lambda: (JSON, b'{"a":' * 90 + filled(ORDER_LINE) + b"}" * 90),
    "escapes": lambda: (JSON, filled(b'"%b"' % (b"\\u003a\\\\" * 100))),
    "escaped form": lambda: (FORM, b"a=" + b"%41b" * (SIZE // 4)),
    "form of backslashes": lambda: (FORM, b"a=%41+" + b"\\" * SIZE + b"%"),
    "form of percent signs": lambda: (FORM, b"a=" + b"%" * SIZE),
    "most fields": lambda: (FORM, filled(b"a=" + b"%41" * 267, SIZE, b"", b"&", b"%")),
    "most parts": lambda: (MULTIPART, _PART % (b"", b"x" * 740) * 9990 + b"--cut--"),
    "long part headers": lambda: (MULTIPART, _PART % (b";a=b" * 190, b"") * 9990 + b"--cut--"),
    "false boundaries": lambda: (MULTIPART, _PART % (b"", b"\r\n--cut-x" * 888_000) + b"--cut--"),
}


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(content_type):
    """Print the CPU time and the rise in peak memory for the body on standard input."""
    from onceward.http.content import Spool, of_body
    from onceward.keys.identity import digest

    body = Spool()
    while chunk := sys.stdin.buffer.read(1 << 16):
        body.write(chunk)
    before, started = peak(), time.process_time()
    digest(of_body(content_type.encode(), body))
    print(json.dumps([time.process_time() - started, peak() - before]))


def cost(shape):
    content_type, body = SHAPES[shape]()
    command = sys.executable, "-m", __spec__.name, content_type
    return json.loads(subprocess.check_output(command, input=body))


def figures():
    costs = {shape: cost(shape) for shape in SHAPES}
    for index, unit in enumerate(["CPU s", "MB"]):
        worst = max(costs, key=lambda shape: costs[shape][index])
        yield Figure(f"{unit}, order lines", costs["order lines"][index])
        what = f"{unit}, the worst of {len(costs)} shapes ({worst})"
        yield Figure(what, costs[worst][index])


if __name__ == "__main__":
    measure(sys.argv[1])
