"""Our own reading and writing of frames agrees with websockets', however the bytes are cut."""

import random

import pytest
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from onceward.config.sockets import Socket, frame_of

LENGTHS = (0, 1, 2, 119, 120, 121, 122, 123, 124, 125, 126, 127, 128, 130, 65_535, 65_536)


class Recorder(Socket):
    def __init__(self, side):
        super().__init__(Protocol(side))
        self.messages, self.sent = [], []

    def on_message(self, message):
        self.messages.append(message)

    def send(self, frame):
        self.sent.append(frame)

    def disconnect(self):
        self.messages.append("disconnected")


@pytest.mark.parametrize("side", [Side.SERVER, Side.CLIENT])
def test_messages_arrive_whole_and_in_order(side):
    chance, socket, wanted, is_masked = random.Random(1), Recorder(side), [], side is Side.SERVER
    for _ in range(600):
        text = chance.randbytes(chance.choice(LENGTHS))
        frames = chance.choice(
            [
                [Frame(Opcode.TEXT, text)],
                [Frame(Opcode.PING, b"x"), Frame(Opcode.TEXT, text)],
                [Frame(Opcode.TEXT, text[:9], fin=False), Frame(Opcode.CONT, text[9:])],
            ]
        )
        data = b"".join(frame.serialize(mask=is_masked) for frame in frames)
        cut = chance.choice([0, chance.randrange(min(len(data), 12)), chance.randrange(len(data))])
        for piece in filter(None, (data[:cut], data[cut:])):
            socket.data_received(piece)
        wanted.append(text)
    assert socket.messages == wanted


def test_the_rest_of_a_frame_is_not_taken_for_a_frame():
    socket, inner = Recorder(Side.CLIENT), frame_of(b"inner")
    socket.data_received(frame_of(inner)[:2])
    socket.data_received(inner)
    assert socket.messages == [inner]


def test_a_frame_that_is_masked_the_wrong_way_ends_the_connection():
    socket = Recorder(Side.SERVER)
    socket.data_received(frame_of(b"not masked"))
    assert socket.messages == ["disconnected"]


@pytest.mark.parametrize("length", LENGTHS)
def test_the_library_reads_what_we_write(length):
    text, client = b"x" * length, Recorder(Side.CLIENT)
    client.send_text(text)
    for side, frame in ((Side.SERVER, client.sent[0]), (Side.CLIENT, frame_of(text))):
        (reader := Protocol(side)).receive_data(frame)
        assert reader.events_received() == [Frame(Opcode.TEXT, text)]
