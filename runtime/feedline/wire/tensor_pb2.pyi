from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "content", "strings", "floats", "doubles", "ints", "complex_floats", "longs", "bools", "complex_doubles", "halves", "unsigned_ints", "unsigned_longs")
    class Shape(_message.Message):
        __slots__ = ("dimensions", "unknown_rank")
        class Dimension(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
        dimensions: _containers.RepeatedCompositeFieldContainer[Tensor.Shape.Dimension]
        unknown_rank: bool
        def __init__(self, dimensions: _Optional[_Iterable[_Union[Tensor.Shape.Dimension, _Mapping]]] = ..., unknown_rank: _Optional[bool] = ...) -> None: ...
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FLOATS_FIELD_NUMBER: _ClassVar[int]
    LONGS_FIELD_NUMBER: _ClassVar[int]
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_DOUBLES_FIELD_NUMBER: _ClassVar[int]
    HALVES_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_INTS_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_LONGS_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: Tensor.Shape
    content: bytes
    strings: _containers.RepeatedScalarFieldContainer[bytes]
    floats: _containers.RepeatedScalarFieldContainer[float]
    doubles: _containers.RepeatedScalarFieldContainer[float]
    ints: _containers.RepeatedScalarFieldContainer[int]
    complex_floats: _containers.RepeatedScalarFieldContainer[float]
    longs: _containers.RepeatedScalarFieldContainer[int]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    complex_doubles: _containers.RepeatedScalarFieldContainer[float]
    halves: _containers.RepeatedScalarFieldContainer[int]
    unsigned_ints: _containers.RepeatedScalarFieldContainer[int]
    unsigned_longs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[Tensor.Shape, _Mapping]] = ..., content: _Optional[bytes] = ..., strings: _Optional[_Iterable[bytes]] = ..., floats: _Optional[_Iterable[float]] = ..., doubles: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ..., complex_floats: _Optional[_Iterable[float]] = ..., longs: _Optional[_Iterable[int]] = ..., bools: _Optional[_Iterable[bool]] = ..., complex_doubles: _Optional[_Iterable[float]] = ..., halves: _Optional[_Iterable[int]] = ..., unsigned_ints: _Optional[_Iterable[int]] = ..., unsigned_longs: _Optional[_Iterable[int]] = ...) -> None: ...
