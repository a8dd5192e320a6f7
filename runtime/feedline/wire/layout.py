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
import math
import operator
import re
import sys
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
MAX_EMPTY_VALUES = 1 << 18
"""In a frame. They take no bytes on the wire, but time and memory in the reader."""

# Only what `_dtype_name` writes. NumPy takes far more, and dies of a division by zero on some of it.
_PLAIN_DTYPE = re.compile(r"[<>|](?:[biufcSUV][0-9]{1,10}|[mM]8(?:\[(?:[1-9][0-9]{0,8})?[a-zA-Z]{1,2}\])?)")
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
    reader = _BlockReader(payload, smallest_view)
    try:
        for stacked, offset, data, valid in json.loads(layout):
            if offset < 0 or type(stacked) is not int or not 0 <= stacked < MAX_STEPS_PER_FRAME - steps:
                raise ValueError("a block's offset or count is out of range")
            blocks.append(reader.block(stacked, offset, data, valid))
            steps += stacked or 1
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError) as error:
        raise ProtocolError(f"a frame's layout is malformed: {error}") from None
    return blocks


class _BlockReader:
    def __init__(self, payload: Bytes, smallest_view: int) -> None:
        self._payload = payload
        self._smallest_view = smallest_view
        self._offset = 0
        # Or a short layout could have the same bytes copied without end.
        self._left = len(payload) + MAX_EMPTY_VALUES

    def block(self, stacked: int, offset: int, data: Any, valid: Any) -> Block:
        self._offset = offset
        value, marks = self.read(data, 0), None if valid is None else self.read(valid, 0)
        if not (marks is None or (isinstance(marks, np.ndarray) and marks.dtype == bool and marks.ndim == 1)):
            raise ValueError("a block's marks are not a row of booleans")
        if stacked:
            for column in value.values() if isinstance(value, dict) and value else [value]:
                if not isinstance(column, np.ndarray | list) or len(column) != stacked:
                    raise ValueError("a stacked block has the wrong length")
                if isinstance(column, np.ndarray) and not column.size:
                    self._spend(stacked)
        return Block(value, marks, stacked, dead=value is DEAD)

    def _spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise ValueError(f"it uses bytes twice, or has over {MAX_EMPTY_VALUES} empty values")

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
        dtype, item_cost = _named_dtype(name) if isinstance(name, str) else _record_dtype(name, 0)
        if start < 0 or -1 in shape:  # NumPy refuses every other negative size
            raise ValueError("an array's start or shape is negative")
        start += self._offset
        # NumPy refuses a shape that reaches past the buffer, but takes an empty buffer for none at all.
        array: Array = np.ndarray(shape, dtype, self._payload, start)
        if array.nbytes > len(self._payload) - start:
            raise ValueError("an array reaches past the payload")
        self._spend(math.prod(array.shape) * item_cost)
        if dtype.kind == "U" and array.nbytes:
            codes = array.reshape(-1).view(f"{dtype.byteorder}u4")
            if codes.max() > sys.maxunicode:
                raise ValueError("an array's text is not Unicode")
        return array


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> Any:
    return dtype.name if is_extended(dtype) else npy.dtype_to_descr(dtype)


@functools.lru_cache(maxsize=256)
def _named_dtype(name: str) -> tuple[np.dtype[Any], int]:
    """With what an item costs: its bytes, and at least one."""
    dtype = np.dtype(name) if _PLAIN_DTYPE.fullmatch(name) else extended_dtype(name[:80])
    return dtype, max(1, dtype.itemsize)


def _record_dtype(fields: Any, depth: int) -> tuple[np.dtype[Any], int]:
    """Likewise. Each field's name is checked before NumPy sees it."""
    if depth > MAX_DEPTH:
        raise ValueError("a dtype is nested too deeply")
    cost = 0
    for _, kind, *rest in fields:
        _, each = _named_dtype(kind) if isinstance(kind, str) else _record_dtype(kind, depth + 1)
        cost += each * math.prod(map(operator.index, rest[0] if rest else ()))
    return npy.descr_to_dtype(fields), max(1, cost)
