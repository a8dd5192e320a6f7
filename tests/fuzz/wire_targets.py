"""What a reader gets from a worker, and a worker from a reader."""

import functools
import io
import itertools
import socket
import zlib

import ml_dtypes
import numpy as np

from feedline.errors import ConfigError, PipelineError, ProtocolError
from feedline.pipeline.block import Block
from feedline.pipeline.executor import Executor
from feedline.pipeline.plan import Plan, Reading
from feedline.pipeline.streams.lane_run import OpenLanes
from feedline.service.answer import Answer
from feedline.wire import data_pb2 as data
from feedline.wire import frames
from feedline.wire.buffers import BufferPool
from feedline.wire.channel import Channel
from feedline.wire.delivery import Delivery
from feedline.wire.layout import FlatBlock, decode_blocks, encode_layout
from feedline.wire.messages import decode_error, decode_outline, encode_error, encode_outline
from feedline.wire.news import read_news
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.tensors import DEAD
from tests.fuzz.target import Target, UnusableError, from_json, to_json
from tests.support import pipelines, streams

KEY = RendezvousKey("/job:w/replica:0/task:0/device:CPU:0", 0x9F3C, "/job:worker/task:3", "train", 0, 0, 17)
PAYLOAD = np.zeros(1 << 20, np.uint8)
PAYLOAD[-1024:] = 255


@functools.cache
def executors():
    offered = {
        "counting": pipelines.counting(size=40, shuffle=True),
        "unbatched": pipelines.counting(batch=0),
        "noisy": pipelines.noisy(size=20, batch=4),
        "skips": streams.standing_in(),
        **{kind: streams.streamed(kind=kind, batch=4, lanes=2) for kind in streams.KINDS},
    }
    return {name: Executor(pipeline) for name, pipeline in offered.items()}


def answer(name, turns, **fields):
    """The frames of the first turns."""
    executor = executors()[name]
    defaults = {"key": str(KEY), "steps": 2, "world_size": 1, "lane": 0 if executor.outline.lanes else None}
    request = data.Request(**defaults | fields)
    answering = Answer(request, "reader", executor, BufferPool(0), None, OpenLanes())
    return [frame for turn in itertools.islice(answering.turns(), turns) for frame in turn]


def sealed(cursor):
    """A cursor's text. The checksum would keep a fuzzer from what lies behind it."""
    text = to_json(cursor)
    return f"{zlib.crc32(text):08x}{text.decode()}"


# --- Frames


class Recording(io.BytesIO):
    family = socket.AF_INET

    def recv_into(self, buffer, size, flags):
        return self.readinto(buffer)


def read_frames(recorded):
    channel = Channel(Recording(recorded))
    while channel.socket.tell() < len(recorded):
        message, size, _ = channel.receive(data.WorkerFrame, frames.FROM_WORKER)
        # A reader only reserves the payload's memory until the bytes come.
        payload = np.empty(min(size, len(recorded)), np.uint8)
        channel.receive_into(payload.data)
        match message.WhichOneof("kind"):
            case "welcome":
                outline = decode_outline(message.welcome.outline)
                outline.facts()
                Plan(outline, Reading()).steps_from(0)
            case "steps":
                RendezvousKey.parse(message.steps.key)
                Delivery(decode_blocks(message.steps.layout, payload), read_news(message.steps)).chunk()
            case "failure":
                str(decode_error(message.failure.error))
            case "refusal":
                str(decode_error(message.refusal))


def frame_seeds():
    def recorded(header, payload=()):
        return frames.encode_head(header, sum(map(len, payload))) + b"".join(payload)

    failure = data.Failure(key=str(KEY), error=encode_error(PipelineError("bad", "map(f)", 3, "Traceback")))
    seeds = [recorded(data.WorkerFrame(failure=failure))]
    for name, executor in executors().items():
        seeds.append(recorded(data.WorkerFrame(welcome={"outline": encode_outline(executor.outline)})))
        seeds += [recorded(frame.header, frame.payload) for frame in answer(name, 1)]
    return seeds


# --- Layouts


def read_layout(layout):
    delivery = Delivery(decode_blocks(layout, PAYLOAD), read_news(data.Steps()))
    chunk = delivery.chunk()
    assert len(chunk.data) == delivery.steps
    assert all(marks.dtype == bool and marks.ndim == 1 for marks in chunk.valid.values())


def layout_seeds():
    kinds = ["?", ">i2", "f4", "c16", "S3", "U2", "V5", "V0", "M8[D]", "m8[10ms]", ml_dtypes.bfloat16]
    kinds.append([("a", "<i2"), ("b", [("c", ">f4", (2, 3))])])
    blocks = [
        *(Block([np.zeros((2, 3), kind)]) for kind in kinds),
        Block((np.int8(1), np.float64(2), np.datetime64("2020"), np.zeros((), "S2")[()])),
        Block({"a": np.zeros((4, 2)), "b": np.zeros((4, 0)), "c": [["x"]] * 4}, stacked=4),
        Block(np.zeros((3, 1 << 14), np.int8), stacked=3),
        Block({1: (None, 1.5, 1j, "é", DEAD), "b": [b"x" * 300_000]}, np.array([True, False])),
        Block([np.zeros(3, "V0"), np.zeros(2, [("a", "u1", (0,))]), np.str_("é")]),
        Block(None, dead=True),
    ]
    return [encode_layout([(0, FlatBlock(block))]) for block in blocks]


# --- Keys


def read_key(text):
    key = RendezvousKey.parse(text.decode(errors="replace"))
    assert RendezvousKey.parse(str(key)) == key
    assert max(key.frame, key.iteration, key.step_id) < 2**64


# --- Requests


def serve_request(text):
    try:
        name, epoch, row, step_id, cursor, fields = from_json(text)
        key = KEY._replace(frame=epoch, iteration=row, step_id=step_id)
        fields = {**fields, "key": str(key), "cursor": sealed(cursor) if cursor else ""}
        executors()[name], data.Request(**fields)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise UnusableError from None
    return answer(name, 2, **fields)


def request_seeds():
    seeds = []
    for name, executor in executors().items():
        fields = {"steps": 2, "seed": 0, "rank": 0, "world_size": 1, "repeat": False, "byte_limit": 0}
        row, cursor = 4, None
        if executor.outline.lanes:
            fields["lane"] = 0
            latest = [
                each for frame in answer(name, 9, steps=12) for each in frame.header.steps.facts.cursors
            ][-1]
            row, cursor = 2 * (latest.row + latest.row % 2), from_json(latest.text[8:])
        seeds.append(to_json([name, 0, row, 1, cursor, fields]))
    return seeds


TARGETS = {
    "frames": Target(read_frames, frame_seeds, (ProtocolError, ConfigError, ConnectionResetError)),
    "layout": Target(read_layout, layout_seeds, (ProtocolError,), is_json=True),
    "keys": Target(read_key, lambda: [str(KEY).encode()], (ProtocolError,)),
    "requests": Target(
        serve_request, request_seeds, (ProtocolError, ConfigError, UnusableError), is_json=True
    ),
}
