"""Feedline keeps accelerators fed: every record exactly once, and the same bytes on every run."""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.errors import (
    BadRecordError,
    ConfigError,
    DataError,
    DeviceError,
    FeedlineError,
    PipelineChangedError,
    PipelineError,
    ProtocolError,
    ServiceTimeoutError,
    StateError,
    WorkerCrashError,
)
from feedline.version import __version__

if TYPE_CHECKING:
    from feedline.client.handover import Step
    from feedline.client.loader import Loader
    from feedline.formats.csv import read_csv
    from feedline.formats.images import read_images
    from feedline.formats.jsonl import read_jsonl
    from feedline.formats.parquet import read_parquet
    from feedline.formats.tfrecord import read_tfrecord
    from feedline.formats.tokens import read_tokens
    from feedline.formats.webdataset import read_webdataset
    from feedline.pipeline.builder import Pipeline
    from feedline.pipeline.entrypoint import load_pipeline
    from feedline.pipeline.starts import mix, source, stream
    from feedline.service.local import LocalService

# Loaded at first use, so that the operator needs no NumPy and a worker's processes no gRPC.
_LAZY = {
    "Loader": "feedline.client.loader",
    "LocalService": "feedline.service.local",
    "Pipeline": "feedline.pipeline.builder",
    "Step": "feedline.client.handover",
    "load_pipeline": "feedline.pipeline.entrypoint",
    "mix": "feedline.pipeline.starts",
    "read_csv": "feedline.formats.csv",
    "read_images": "feedline.formats.images",
    "read_jsonl": "feedline.formats.jsonl",
    "read_parquet": "feedline.formats.parquet",
    "read_tfrecord": "feedline.formats.tfrecord",
    "read_tokens": "feedline.formats.tokens",
    "read_webdataset": "feedline.formats.webdataset",
    "source": "feedline.pipeline.starts",
    "stream": "feedline.pipeline.starts",
}

__all__ = [
    "BadRecordError",
    "ConfigError",
    "DataError",
    "DeviceError",
    "FeedlineError",
    "Loader",
    "LocalService",
    "Pipeline",
    "PipelineChangedError",
    "PipelineError",
    "ProtocolError",
    "ServiceTimeoutError",
    "StateError",
    "Step",
    "WorkerCrashError",
    "__version__",
    "load_pipeline",
    "mix",
    "read_csv",
    "read_images",
    "read_jsonl",
    "read_parquet",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "source",
    "stream",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'feedline' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
