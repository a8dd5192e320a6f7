from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TfDataset(_message.Message):
    __slots__ = ("pipeline", "params")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    params: str
    def __init__(self, pipeline: _Optional[str] = ..., params: _Optional[str] = ...) -> None: ...

class TfDescription(_message.Message):
    __slots__ = ("element_spec", "steps", "order")
    ELEMENT_SPEC_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    element_spec: bytes
    steps: int
    order: str
    def __init__(self, element_spec: _Optional[bytes] = ..., steps: _Optional[int] = ..., order: _Optional[str] = ...) -> None: ...

class TaskReading(_message.Message):
    __slots__ = ("dataset", "description", "epoch", "job", "whole_pool")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    WHOLE_POOL_FIELD_NUMBER: _ClassVar[int]
    dataset: TfDataset
    description: TfDescription
    epoch: int
    job: str
    whole_pool: bool
    def __init__(self, dataset: _Optional[_Union[TfDataset, _Mapping]] = ..., description: _Optional[_Union[TfDescription, _Mapping]] = ..., epoch: _Optional[int] = ..., job: _Optional[str] = ..., whole_pool: _Optional[bool] = ...) -> None: ...

class StepRange(_message.Message):
    __slots__ = ("seed", "start", "stop")
    SEED_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    seed: int
    start: int
    stop: int
    def __init__(self, seed: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ("worker_id", "task_id", "received", "most_steps")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    MOST_STEPS_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    task_id: int
    received: int
    most_steps: int
    def __init__(self, worker_id: _Optional[str] = ..., task_id: _Optional[int] = ..., received: _Optional[int] = ..., most_steps: _Optional[int] = ...) -> None: ...

class LeaseResponse(_message.Message):
    __slots__ = ("steps", "reading", "unknown_task")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_TASK_FIELD_NUMBER: _ClassVar[int]
    steps: StepRange
    reading: TaskReading
    unknown_task: bool
    def __init__(self, steps: _Optional[_Union[StepRange, _Mapping]] = ..., reading: _Optional[_Union[TaskReading, _Mapping]] = ..., unknown_task: _Optional[bool] = ...) -> None: ...

class TaskEnd(_message.Message):
    __slots__ = ("task_id", "received", "unsent", "missing")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    UNSENT_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    task_id: int
    received: int
    unsent: _containers.RepeatedCompositeFieldContainer[StepRange]
    missing: _containers.RepeatedCompositeFieldContainer[StepRange]
    def __init__(self, task_id: _Optional[int] = ..., received: _Optional[int] = ..., unsent: _Optional[_Iterable[_Union[StepRange, _Mapping]]] = ..., missing: _Optional[_Iterable[_Union[StepRange, _Mapping]]] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("worker_id", "open_tasks", "ended")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    OPEN_TASKS_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    open_tasks: _containers.RepeatedScalarFieldContainer[int]
    ended: _containers.RepeatedCompositeFieldContainer[TaskEnd]
    def __init__(self, worker_id: _Optional[str] = ..., open_tasks: _Optional[_Iterable[int]] = ..., ended: _Optional[_Iterable[_Union[TaskEnd, _Mapping]]] = ...) -> None: ...

class SettleResponse(_message.Message):
    __slots__ = ("unwanted_tasks",)
    UNWANTED_TASKS_FIELD_NUMBER: _ClassVar[int]
    unwanted_tasks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, unwanted_tasks: _Optional[_Iterable[int]] = ...) -> None: ...
