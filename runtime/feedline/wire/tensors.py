"""Tensors as messages: for our frames, and in TensorFlow's form."""

from typing import NamedTuple

from feedline.devices.copies import to_host
from feedline.devices.device import Array
from feedline.devices.handle import TensorHandle
from feedline.wire.tensor_pb2 import Tensor

_STRING = 7
_DTYPES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8, "int64": 9,
    "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip


class TensorMessage(NamedTuple):
    """A tensor ready to be sent. A dead one has no content: it says that there is nothing for this step."""

    content: Array | None
    is_dead: bool = False


DEAD = TensorMessage(None, is_dead=True)


def device_tensor_to_message(handle: TensorHandle, is_dead: bool = False) -> TensorMessage:
    """Blocks, and raises the copy's own error. A dead tensor is neither waited for nor copied."""
    return DEAD if is_dead else TensorMessage(to_host(handle))


def encode_tensor(array: Array) -> Tensor:
    """Numbers of a dtype that TensorFlow lacks are widened, and anything else becomes strings."""
    tensor = Tensor(shape=Tensor.Shape(dimensions=[{"size": size} for size in array.shape]))
    if array.dtype.name not in _DTYPES and array.dtype.name.startswith(("float", "int", "uint")):
        array = array.astype("float32" if array.dtype.itemsize < 4 else "float64")
    if array.dtype.name in _DTYPES:
        tensor.dtype = _DTYPES[array.dtype.name]
        tensor.content = (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()
    else:
        tensor.dtype = _STRING
        tensor.strings.extend(
            item if isinstance(item, bytes) else str(item).encode(errors="backslashreplace")
            for item in array.flat
        )
    return tensor
