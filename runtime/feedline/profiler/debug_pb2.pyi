from feedline.wire import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DebugEvent(_message.Message):
    __slots__ = ("wall_time", "graph", "summary", "log")
    class Log(_message.Message):
        __slots__ = ("message",)
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        message: str
        def __init__(self, message: _Optional[str] = ...) -> None: ...
    class Summary(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedCompositeFieldContainer[TensorValue]
        def __init__(self, values: _Optional[_Iterable[_Union[TensorValue, _Mapping]]] = ...) -> None: ...
    WALL_TIME_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    wall_time: float
    graph: bytes
    summary: DebugEvent.Summary
    log: DebugEvent.Log
    def __init__(self, wall_time: _Optional[float] = ..., graph: _Optional[bytes] = ..., summary: _Optional[_Union[DebugEvent.Summary, _Mapping]] = ..., log: _Optional[_Union[DebugEvent.Log, _Mapping]] = ...) -> None: ...

class TensorValue(_message.Message):
    __slots__ = ("tag", "node_name", "tensor", "metadata")
    class Metadata(_message.Message):
        __slots__ = ("plugin",)
        class Plugin(_message.Message):
            __slots__ = ("name", "content")
            NAME_FIELD_NUMBER: _ClassVar[int]
            CONTENT_FIELD_NUMBER: _ClassVar[int]
            name: str
            content: bytes
            def __init__(self, name: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...
        PLUGIN_FIELD_NUMBER: _ClassVar[int]
        plugin: TensorValue.Metadata.Plugin
        def __init__(self, plugin: _Optional[_Union[TensorValue.Metadata.Plugin, _Mapping]] = ...) -> None: ...
    TAG_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    tag: str
    node_name: str
    tensor: _tensor_pb2.Tensor
    metadata: TensorValue.Metadata
    def __init__(self, tag: _Optional[str] = ..., node_name: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., metadata: _Optional[_Union[TensorValue.Metadata, _Mapping]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("nodes",)
    class Node(_message.Message):
        __slots__ = ("name", "op", "device")
        NAME_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        name: str
        op: str
        device: str
        def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Graph.Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Graph.Node, _Mapping]]] = ...) -> None: ...

class EventReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
