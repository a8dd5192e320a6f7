from feedline.wire import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Version(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class MetadataRequest(_message.Message):
    __slots__ = ("dataset_id",)
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    dataset_id: str
    def __init__(self, dataset_id: _Optional[str] = ...) -> None: ...

class MetadataResponse(_message.Message):
    __slots__ = ("metadata",)
    class Metadata(_message.Message):
        __slots__ = ("element_spec", "compression", "cardinality")
        ELEMENT_SPEC_FIELD_NUMBER: _ClassVar[int]
        COMPRESSION_FIELD_NUMBER: _ClassVar[int]
        CARDINALITY_FIELD_NUMBER: _ClassVar[int]
        element_spec: bytes
        compression: int
        cardinality: int
        def __init__(self, element_spec: _Optional[bytes] = ..., compression: _Optional[int] = ..., cardinality: _Optional[int] = ...) -> None: ...
    METADATA_FIELD_NUMBER: _ClassVar[int]
    metadata: MetadataResponse.Metadata
    def __init__(self, metadata: _Optional[_Union[MetadataResponse.Metadata, _Mapping]] = ...) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("dataset_id", "mode", "job_name", "num_consumers", "use_cross_trainer_cache", "target_workers")
    class Sharding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OFF: _ClassVar[JobRequest.Sharding]
        DYNAMIC: _ClassVar[JobRequest.Sharding]
        FILE: _ClassVar[JobRequest.Sharding]
        DATA: _ClassVar[JobRequest.Sharding]
        FILE_OR_DATA: _ClassVar[JobRequest.Sharding]
        HINT: _ClassVar[JobRequest.Sharding]
    OFF: JobRequest.Sharding
    DYNAMIC: JobRequest.Sharding
    FILE: JobRequest.Sharding
    DATA: JobRequest.Sharding
    FILE_OR_DATA: JobRequest.Sharding
    HINT: JobRequest.Sharding
    class Mode(_message.Message):
        __slots__ = ("sharding",)
        SHARDING_FIELD_NUMBER: _ClassVar[int]
        sharding: JobRequest.Sharding
        def __init__(self, sharding: _Optional[_Union[JobRequest.Sharding, str]] = ...) -> None: ...
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    JOB_NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_CONSUMERS_FIELD_NUMBER: _ClassVar[int]
    USE_CROSS_TRAINER_CACHE_FIELD_NUMBER: _ClassVar[int]
    TARGET_WORKERS_FIELD_NUMBER: _ClassVar[int]
    dataset_id: str
    mode: JobRequest.Mode
    job_name: str
    num_consumers: int
    use_cross_trainer_cache: bool
    target_workers: int
    def __init__(self, dataset_id: _Optional[str] = ..., mode: _Optional[_Union[JobRequest.Mode, _Mapping]] = ..., job_name: _Optional[str] = ..., num_consumers: _Optional[int] = ..., use_cross_trainer_cache: _Optional[bool] = ..., target_workers: _Optional[int] = ...) -> None: ...

class JobResponse(_message.Message):
    __slots__ = ("job_id",)
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    def __init__(self, job_id: _Optional[int] = ...) -> None: ...

class IterationRequest(_message.Message):
    __slots__ = ("job_id", "repetition")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    REPETITION_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    repetition: int
    def __init__(self, job_id: _Optional[int] = ..., repetition: _Optional[int] = ...) -> None: ...

class IterationClient(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class TaskList(_message.Message):
    __slots__ = ("tasks", "iteration_finished")
    class Transfer(_message.Message):
        __slots__ = ("protocol", "address")
        PROTOCOL_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        protocol: str
        address: str
        def __init__(self, protocol: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...
    class Task(_message.Message):
        __slots__ = ("worker_address", "id", "iteration_id", "transfers")
        WORKER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        ITERATION_ID_FIELD_NUMBER: _ClassVar[int]
        TRANSFERS_FIELD_NUMBER: _ClassVar[int]
        worker_address: str
        id: int
        iteration_id: int
        transfers: _containers.RepeatedCompositeFieldContainer[TaskList.Transfer]
        def __init__(self, worker_address: _Optional[str] = ..., id: _Optional[int] = ..., iteration_id: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[TaskList.Transfer, _Mapping]]] = ...) -> None: ...
    TASKS_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FINISHED_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[TaskList.Task]
    iteration_finished: bool
    def __init__(self, tasks: _Optional[_Iterable[_Union[TaskList.Task, _Mapping]]] = ..., iteration_finished: _Optional[bool] = ...) -> None: ...

class ElementRequest(_message.Message):
    __slots__ = ("task_id", "allow_skip")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SKIP_FIELD_NUMBER: _ClassVar[int]
    task_id: int
    allow_skip: bool
    def __init__(self, task_id: _Optional[int] = ..., allow_skip: _Optional[bool] = ...) -> None: ...

class ElementResponse(_message.Message):
    __slots__ = ("end_of_sequence", "skip_task", "compressed", "plain")
    END_OF_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SKIP_TASK_FIELD_NUMBER: _ClassVar[int]
    COMPRESSED_FIELD_NUMBER: _ClassVar[int]
    PLAIN_FIELD_NUMBER: _ClassVar[int]
    end_of_sequence: bool
    skip_task: bool
    compressed: CompressedElement
    plain: PlainElement
    def __init__(self, end_of_sequence: _Optional[bool] = ..., skip_task: _Optional[bool] = ..., compressed: _Optional[_Union[CompressedElement, _Mapping]] = ..., plain: _Optional[_Union[PlainElement, _Mapping]] = ...) -> None: ...

class PlainElement(_message.Message):
    __slots__ = ("components",)
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    components: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, components: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ...) -> None: ...

class CompressedElement(_message.Message):
    __slots__ = ("data", "components", "version")
    class Component(_message.Message):
        __slots__ = ("dtype", "shape", "sizes")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        SIZES_FIELD_NUMBER: _ClassVar[int]
        dtype: int
        shape: _tensor_pb2.Tensor.Shape
        sizes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[_tensor_pb2.Tensor.Shape, _Mapping]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...
    DATA_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    components: _containers.RepeatedCompositeFieldContainer[CompressedElement.Component]
    version: int
    def __init__(self, data: _Optional[bytes] = ..., components: _Optional[_Iterable[_Union[CompressedElement.Component, _Mapping]]] = ..., version: _Optional[int] = ...) -> None: ...
