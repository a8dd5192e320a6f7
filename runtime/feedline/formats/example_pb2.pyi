from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Example(_message.Message):
    __slots__ = ("fields", "sequences")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    fields: Fields
    sequences: Sequences
    def __init__(self, fields: _Optional[_Union[Fields, _Mapping]] = ..., sequences: _Optional[_Union[Sequences, _Mapping]] = ...) -> None: ...

class Fields(_message.Message):
    __slots__ = ("named",)
    class NamedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Values
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Values, _Mapping]] = ...) -> None: ...
    NAMED_FIELD_NUMBER: _ClassVar[int]
    named: _containers.MessageMap[str, Values]
    def __init__(self, named: _Optional[_Mapping[str, Values]] = ...) -> None: ...

class Sequences(_message.Message):
    __slots__ = ("named",)
    class Steps(_message.Message):
        __slots__ = ("steps",)
        STEPS_FIELD_NUMBER: _ClassVar[int]
        steps: _containers.RepeatedCompositeFieldContainer[Values]
        def __init__(self, steps: _Optional[_Iterable[_Union[Values, _Mapping]]] = ...) -> None: ...
    class NamedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Sequences.Steps
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Sequences.Steps, _Mapping]] = ...) -> None: ...
    NAMED_FIELD_NUMBER: _ClassVar[int]
    named: _containers.MessageMap[str, Sequences.Steps]
    def __init__(self, named: _Optional[_Mapping[str, Sequences.Steps]] = ...) -> None: ...

class Values(_message.Message):
    __slots__ = ("strings", "float32", "int64")
    class Strings(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, items: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Floats(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, items: _Optional[_Iterable[float]] = ...) -> None: ...
    class Integers(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, items: _Optional[_Iterable[int]] = ...) -> None: ...
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    FLOAT32_FIELD_NUMBER: _ClassVar[int]
    INT64_FIELD_NUMBER: _ClassVar[int]
    strings: Values.Strings
    float32: Values.Floats
    int64: Values.Integers
    def __init__(self, strings: _Optional[_Union[Values.Strings, _Mapping]] = ..., float32: _Optional[_Union[Values.Floats, _Mapping]] = ..., int64: _Optional[_Union[Values.Integers, _Mapping]] = ...) -> None: ...
