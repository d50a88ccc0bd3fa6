"""The least that can stand for a node, for our center and for etcd, so that the server is timed.

Each speaks its protocol on a bare socket, with no library, and checks and keeps nothing.
"""

import asyncio
import random
import re
import struct

from onceward.config.wire import DEFAULT_HEARTBEAT

_UPDATE = re.compile(rb'"update","version":(\d+),"hash":"(\w+)"')
_NUMBER = re.compile(rb'"number": (\d+)')
_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4


class _Node(asyncio.Protocol):
    def __init__(self, name, finished):
        self.name, self.finished, self.buffer = name, finished, b""
        self.ready = asyncio.get_running_loop().create_future()

    @classmethod
    async def start(cls, name, finished, ports, *more):
        number = int(name.rpartition("-")[2])
        # One address has too few ports for 50,000 connections.
        source = f"127.0.0.{1 + number // 10_000}", 0
        _, node = await asyncio.get_running_loop().create_connection(
            lambda: cls(name, finished, *more),
            *("127.0.0.1", ports[number % len(ports)]),
            local_addr=source,
        )
        await node.ready
        return node


class OurNode(_Node):
    """Acknowledges each update, and sends heartbeats as often as a real agent."""

    def __init__(self, name, finished, token):
        super().__init__(name, finished)
        self.token, self.held = token, b""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(
            f"GET /config/push?name=app&node={self.name} HTTP/1.1\r\nHost: center\r\n"
            "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {'A' * 22}==\r\n"
            f"Authorization: Bearer {self.token}\r\n\r\n".encode()
        )

    def data_received(self, data):
        if not self.ready.done():
            assert data.startswith(b"HTTP/1.1 101"), data
            self.ready.set_result(None)
            self.beat(random.random())
        elif update := _UPDATE.search(data):
            self.held = b'"version":%s,"hash":"%s",' % update.groups()
            self.send(b'{%s"layout":""}' % self.held)
            self.finished(int(update[1]) - 1)

    def beat(self, share=1):
        if not self.transport.is_closing():
            asyncio.get_running_loop().call_later(DEFAULT_HEARTBEAT * share, self.beat)
            self.send(b'{%s"layout":"","heartbeat":true}' % self.held)

    def send(self, text):
        self.transport.write(b"\x81%c\0\0\0\0%s" % (0x80 | len(text), text))


def _frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def _field(number, value):
    return b"%c%c%s" % (number << 3 | 2, len(value), value)


def _call(stream, method, message, flags):
    """Return the HTTP/2 frames of a gRPC request."""
    headers = {":method": "POST", ":scheme": "http", ":path": f"/etcdserverpb.{method}"}
    headers |= {":authority": "etcd", "content-type": "application/grpc", "te": "trailers"}
    block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
    body = struct.pack(">BI", 0, len(message)) + message
    return _frame(_HEADERS, _END_HEADERS, stream, block) + _frame(_DATA, flags, stream, body)


class EtcdNode(_Node):
    """Watches a key over gRPC, and writes an ACK for each value."""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + _frame(_SETTINGS, 0, 0, struct.pack(">HI", 4, 1 << 30))
            + _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
            + _call(1, "Watch/Watch", _field(1, _field(1, b"/config/app")), 0)
        )
        self.prepare()

    def prepare(self):
        """Encode the ACKs ahead of time, since one takes more work than one of ours."""
        key = _field(1, f"/acks/app/{self.name}".encode())
        puts = ((stream, key + _field(2, b"%d" % stream)) for stream in range(3, 200, 2))
        self.acks = iter([_call(stream, "KV/Put", pair, _END_STREAM) for stream, pair in puts])

    def data_received(self, data):
        self.buffer += data
        while len(self.buffer) >= (end := 9 + int.from_bytes(self.buffer[:3])):
            kind, flags, stream = struct.unpack_from(">BBI", self.buffer, 3)
            payload, self.buffer = self.buffer[9:end], self.buffer[end:]
            if kind in (_SETTINGS, _PING) and not flags & _ACK:
                self.transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif kind == _DATA and stream > 1:
                self.finished(self.number)
            elif kind == _DATA and (value := _NUMBER.search(payload)):
                self.number = int(value[1])
                self.transport.write(next(self.acks))
            elif kind == _DATA:
                self.ready.set_result(None)
