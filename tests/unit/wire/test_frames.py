import fcntl
import os
import re
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.errors import ConfigError, PipelineError, ProtocolError
from feedline.wire import data_pb2 as data
from feedline.wire import frames
from feedline.wire.address import Address
from feedline.wire.buffers import BufferPool
from feedline.wire.channel import Channel
from feedline.wire.messages import decode_error, encode_error
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.slots import MAX_SLOTS, SlotReader, SlotWriter
from tests.support.servers import ROOT

NAMES = st.text(st.characters(exclude_characters=";"), min_size=1)
COUNTS = st.integers(0, 2**62)


@given(st.builds(RendezvousKey, NAMES, st.integers(0, 2**64 - 1), NAMES, NAMES, COUNTS, COUNTS, COUNTS))
def test_a_rendezvous_key_has_six_parts_and_parses_back(key):
    assert len(str(key).split(";")) == 6
    assert RendezvousKey.parse(str(key)) == key


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a;00000000000000ff;b;n;0:0",
        "a;00000000000000ff;b;n;0:0;1;2",
        "a;xyz;b;n;0:0;1",
        "a;00000000000000ff;b;n;0;1",
    ],
)
def test_any_other_key_is_refused(text):
    with pytest.raises(ProtocolError, match="six parts"):
        RendezvousKey.parse(text)


def test_the_bytes_of_protocol_1_stay_as_they_are():
    hello = data.ReaderFrame(hello=data.Hello(protocol_version=1, worker_id="w", pipeline="p", params="{}"))
    sent = frames.encode_preamble(3) + frames.encode_head(hello, 0)
    assert sent == b"FEEDLN\x03\x00" + b"\x0e\0\0\0" + b"\0" * 8 + b'\n\x0c\x08\x01\x12\x01w\x1a\x01p"\x02{}'


@pytest.mark.parametrize("timeout", [None, 30], ids=["whole", "in pieces"])
def test_a_frame_of_more_buffers_than_one_call_takes_arrives_whole(timeout):
    parts = [memoryview(bytes([index % 256]) * (index % 900)) for index in range(3000)]
    left, right = socket.socketpair()
    left.settimeout(timeout)  # a socket with a timeout sends only what fits
    with left, right:
        sender = threading.Thread(target=Channel(left).send, args=(data.Started(key="k"), parts))
        sender.start()
        frame = Channel(right).receive(data.Started, frames.FROM_WORKER)
        payload = bytearray(frame.payload_size)
        Channel(right).receive_into(memoryview(payload))
        sender.join()
    assert (frame.header.key, payload) == ("k", b"".join(parts))


def test_an_error_survives_any_text():
    error = decode_error(encode_error(PipelineError("bad \udcff", "map(f)", 0, "x" * 10**6 + "end")))
    assert (error.reason, error.stage, error.record) == ("bad \\udcff", "map(f)", 0)
    assert error.traceback.endswith("end")
    assert len(error.traceback) < 70_000


@pytest.mark.parametrize(
    ("text", "expected"), [("grpc://a.b:1", ("a.b", 1)), ("[::1]:5050\n", ("::1", 5050))]
)
def test_addresses(text, expected):
    assert Address.parse(text) == Address.parse(str(Address(*expected))) == expected


@pytest.mark.parametrize("text", ["photos", ":5050", "a:0", "a:70000", "::1:5050", "http://a:1", "unix:/a:1"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Address.parse(text)


def test_a_pooled_buffer_is_reused_only_after_its_last_view_dies():
    pool = BufferPool(spare=2)
    view = pool.acquire(1 << 20)[8:].view(np.int64)[::2]
    address = view.ctypes.data - 8
    other = pool.acquire(1 << 20)
    assert other.ctypes.data != address
    del view
    assert pool.acquire(1 << 20).ctypes.data == address


def test_a_slot_is_shared_and_is_released_only_after_its_last_view_dies():
    writer, reader = SlotWriter(), SlotReader()
    slots = [writer.acquire(100) for _ in range(MAX_SLOTS)]
    assert writer.acquire(100) is None
    for slot in slots:
        reader.adopt(slot.id, slot.fd)
        with pytest.raises(PermissionError):
            os.ftruncate(slot.fd, 0)
        os.close(slot.fd)

    slots[3].memory[:100] = 7
    view = reader.view(slots[3].id, 100)[10:][::2]
    assert (set(view), reader.take_returned()) == ({7}, ([], []))
    del view
    writer.release(reader.take_returned()[0])
    again = writer.acquire(100)
    assert (again.id, again.fd) == (slots[3].id, None)


def test_a_slot_cannot_be_released_twice():
    with pytest.raises(ProtocolError, match="does not hold"):
        SlotWriter().release([0])


@pytest.mark.parametrize(
    ("size", "seal", "reason"),
    [
        (64, 0, "not sealed"),
        (0, fcntl.F_SEAL_SHRINK, "is empty"),
        (1 << 40, fcntl.F_SEAL_SHRINK, "past the limit"),
    ],
)
def test_a_reader_refuses_a_slot_that_could_harm_it(size, seal, reason):
    with open(os.memfd_create("slot", os.MFD_ALLOW_SEALING), "wb") as slot:
        slot.truncate(size)
        fcntl.fcntl(slot, fcntl.F_ADD_SEALS, seal)
        with pytest.raises(ProtocolError, match=reason):
            SlotReader().adopt(0, slot.fileno())


def test_a_reader_refuses_a_socket_for_a_slot_and_new_memory_for_one_in_use():
    reader, slot = SlotReader(), SlotWriter().acquire(100)
    with socket.socket(socket.AF_UNIX) as sock, pytest.raises(ProtocolError, match="not sealed"):
        reader.adopt(0, sock.fileno())
    reader.adopt(slot.id, slot.fd)
    reader.view(slot.id, 100)
    with pytest.raises(ProtocolError, match="in use"):
        reader.adopt(slot.id, slot.fd)
    os.close(slot.fd)


def test_the_generated_modules_match_the_protos(tmp_path):
    def descriptor(path):
        return re.search(r"AddSerializedFile\((.*)\)", path.read_text())[1]

    subprocess.run([sys.executable, ROOT / "hack/generate-protos", tmp_path], check=True)
    generated = list(tmp_path.rglob("*_pb2.py"))
    assert len(generated) >= 5
    for fresh in generated:
        committed = ROOT / "runtime" / fresh.relative_to(tmp_path)
        assert descriptor(committed) == descriptor(fresh), "run `make generate`"
