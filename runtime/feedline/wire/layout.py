"""Steps as raw bytes, plus JSON that says how to read them. No I/O, and nothing is unpickled.

A frame's layout is a list of blocks, each `[stacked, offset, data, valid]`. In `data` and `valid`, None,
booleans, numbers and short strings stand for themselves, and everything else is a list that opens with a tag:

    ["dict", key, value, ...]    ["list", item, ...]    ["tuple", item, ...]    ["complex", real, imag]
    ["array", start, dtype, shape]    ["scalar", start, dtype]
    ["bytes", start, size]    ["str", start, size]    ["dead"]

`start` counts from the block's `offset` in the payload.
"""

import functools
import json
from typing import Any

import numpy as np
from numpy.lib import format as npy

from feedline.devices.device import Array
from feedline.devices.dtypes import extended_dtype, is_extended
from feedline.devices.handle import TensorHandle
from feedline.errors import ProtocolError
from feedline.pipeline.block import Block
from feedline.pipeline.deferred import Deferred
from feedline.pipeline.nest import MAX_DEPTH
from feedline.wire.buffers import ALIGNMENT, Bytes
from feedline.wire.tensors import DEAD, TensorMessage, device_tensor_to_message

MAX_STEPS_PER_FRAME = 1 << 16

_LONGEST_INLINE_TEXT = 256
# A view would keep its whole frame alive, so a trainer that saves each batch's ids would save its images too.
_SMALLEST_VIEW = 64 << 10
_SMALLEST_VIEW_SHARE = 1 / 16


class FlatBlock:
    """A block taken apart: its nodes for the layout, and the arrays to write at each start."""

    def __init__(self, block: Block) -> None:
        self.stacked = block.stacked
        self.steps = block.steps
        self.leaves: list[tuple[int, Array | Deferred]] = []
        self.size = 0
        self.nodes = self._node(DEAD if block.dead else block.data), self._node(block.valid)

    def _node(self, value: Any) -> Any:
        if isinstance(value, TensorHandle):
            value = device_tensor_to_message(value)
        if isinstance(value, TensorMessage):
            return ["dead"] if value.is_dead else self._node(value.content)
        if isinstance(value, np.ndarray | Deferred):
            return ["array", self._place(value), _dtype_name(value.dtype), value.shape]
        if isinstance(value, dict):
            return ["dict", *(self._node(part) for item in value.items() for part in item)]
        if isinstance(value, list | tuple):
            return [type(value).__name__, *map(self._node, value)]
        if isinstance(value, np.generic):
            return ["scalar", self._place(np.asarray(value)), _dtype_name(value.dtype)]
        if isinstance(value, bytes):
            return ["bytes", self._place(np.frombuffer(value, np.uint8)), len(value)]
        if isinstance(value, str) and not (len(value) <= _LONGEST_INLINE_TEXT and value.isascii()):
            encoded = value.encode(errors="surrogatepass")
            return ["str", self._place(np.frombuffer(encoded, np.uint8)), len(encoded)]
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        return value

    def _place(self, leaf: Array | Deferred) -> int:
        start = self.size
        self.leaves.append((start, leaf))
        self.size += -(-leaf.nbytes // ALIGNMENT) * ALIGNMENT
        return start


def encode_layout(blocks: list[tuple[int, FlatBlock]]) -> bytes:
    entries = [[block.stacked, offset, *block.nodes] for offset, block in blocks]
    return json.dumps(entries, separators=(",", ":")).encode()


def decode_blocks(layout: bytes, payload: Bytes, views: bool = True) -> list[Block]:
    """With `views`, large arrays come back as views of `payload`."""
    blocks, steps = [], 0
    smallest_view = (
        max(_SMALLEST_VIEW, int(len(payload) * _SMALLEST_VIEW_SHARE)) if views else len(payload) + 1
    )
    try:
        for stacked, offset, data, valid in json.loads(layout):
            if offset < 0 or not 0 <= stacked < MAX_STEPS_PER_FRAME - steps:
                raise ValueError("a block's offset or count is out of range")
            reader = _BlockReader(payload[offset:], smallest_view)
            value = reader.read(data, 0)
            columns = value.values() if isinstance(value, dict) else [value]
            if stacked and any(len(column) != stacked for column in columns):
                raise ValueError("a stacked block has the wrong length")
            blocks.append(Block(value, reader.read(valid, 0), stacked, dead=value is DEAD))
            steps += stacked or 1
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError) as error:
        raise ProtocolError(f"a frame's layout is malformed: {error}") from None
    return blocks


class _BlockReader:
    def __init__(self, payload: Bytes, smallest_view: int) -> None:
        self._payload = payload
        self._smallest_view = smallest_view

    def read(self, node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH + 2:
            raise ValueError("it is nested too deeply")
        match node:
            case ["array", start, dtype, shape]:
                array = self._array(start, dtype, shape)
                return array if array.nbytes >= self._smallest_view else array.copy()
            case ["dict", *parts]:
                values = [self.read(part, depth + 1) for part in parts]
                return dict(zip(values[::2], values[1::2], strict=True))
            case ["list", *items]:
                return [self.read(item, depth + 1) for item in items]
            case ["tuple", *items]:
                return tuple(self.read(item, depth + 1) for item in items)
            case ["scalar", start, dtype]:
                return self._array(start, dtype, ()).copy()[()]
            case ["bytes", start, size]:
                return self._array(start, "|u1", (size,)).tobytes()
            case ["str", start, size]:
                return str(self._array(start, "|u1", (size,)).data, errors="surrogatepass")
            case ["dead"]:
                return DEAD
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case list() | dict():
                raise ValueError(f"unknown node {str(node)[:40]}")
        return node

    def _array(self, start: int, name: Any, shape: Any) -> Array:
        dtype = _named_dtype(name) if isinstance(name, str) else npy.descr_to_dtype(name)
        if dtype.hasobject:
            raise ValueError("arrays of objects cannot travel")
        if start < 0 or min(shape, default=0) < 0:
            raise ValueError("an array's start or shape is negative")
        # NumPy refuses a shape that reaches past the buffer, but takes an empty buffer for none at all.
        array: Array = np.ndarray(shape, dtype, self._payload, start)
        if array.nbytes > len(self._payload) - start:
            raise ValueError("an array reaches past the payload")
        return array


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> Any:
    return dtype.name if is_extended(dtype) else npy.dtype_to_descr(dtype)


@functools.lru_cache(maxsize=256)
def _named_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name) if name.startswith(("<", ">", "|")) else extended_dtype(name)
