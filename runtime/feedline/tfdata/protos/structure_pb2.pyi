from feedline.wire import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Structure(_message.Message):
    __slots__ = ("tensor", "other", "list", "tuple", "dict", "named_tuple")
    class TensorSpec(_message.Message):
        __slots__ = ("shape", "dtype")
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        shape: _tensor_pb2.Tensor.Shape
        dtype: int
        def __init__(self, shape: _Optional[_Union[_tensor_pb2.Tensor.Shape, _Mapping]] = ..., dtype: _Optional[int] = ...) -> None: ...
    class TypeSpec(_message.Message):
        __slots__ = ("kind", "state", "name")
        KIND_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        kind: int
        state: Structure
        name: str
        def __init__(self, kind: _Optional[int] = ..., state: _Optional[_Union[Structure, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Structure]
        def __init__(self, items: _Optional[_Iterable[_Union[Structure, _Mapping]]] = ...) -> None: ...
    class Dict(_message.Message):
        __slots__ = ("items",)
        class ItemsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Structure
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Structure, _Mapping]] = ...) -> None: ...
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.MessageMap[str, Structure]
        def __init__(self, items: _Optional[_Mapping[str, Structure]] = ...) -> None: ...
    class NamedTuple(_message.Message):
        __slots__ = ("items",)
        class Item(_message.Message):
            __slots__ = ("value",)
            VALUE_FIELD_NUMBER: _ClassVar[int]
            value: Structure
            def __init__(self, value: _Optional[_Union[Structure, _Mapping]] = ...) -> None: ...
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Structure.NamedTuple.Item]
        def __init__(self, items: _Optional[_Iterable[_Union[Structure.NamedTuple.Item, _Mapping]]] = ...) -> None: ...
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OTHER_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    NAMED_TUPLE_FIELD_NUMBER: _ClassVar[int]
    tensor: Structure.TensorSpec
    other: Structure.TypeSpec
    list: Structure.Sequence
    tuple: Structure.Sequence
    dict: Structure.Dict
    named_tuple: Structure.NamedTuple
    def __init__(self, tensor: _Optional[_Union[Structure.TensorSpec, _Mapping]] = ..., other: _Optional[_Union[Structure.TypeSpec, _Mapping]] = ..., list: _Optional[_Union[Structure.Sequence, _Mapping]] = ..., tuple: _Optional[_Union[Structure.Sequence, _Mapping]] = ..., dict: _Optional[_Union[Structure.Dict, _Mapping]] = ..., named_tuple: _Optional[_Union[Structure.NamedTuple, _Mapping]] = ...) -> None: ...
