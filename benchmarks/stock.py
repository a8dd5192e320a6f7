"""TensorFlow's own dispatcher and worker."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

# Otherwise TensorFlow may look for a cloud's metadata server.
ENVIRONMENT = {"NO_GCE_CHECK": "true", "GCE_METADATA_HOST": "127.0.0.1:1", "TF_CPP_MIN_LOG_LEVEL": "3"}


def tensorflow() -> Any:
    os.environ.update(ENVIRONMENT)
    import tensorflow

    return tensorflow


@contextmanager
def servers() -> Iterator[str]:
    """In a process of their own, since TensorFlow's reader skips gRPC for a worker in its process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()


def _serve(parent: Connection) -> None:
    service = tensorflow().data.experimental.service
    # A worker drops what nobody reads any more, rather than hold its cache for five minutes.
    dispatcher = service.DispatchServer(
        service.DispatcherConfig(job_gc_check_interval_ms=500, job_gc_timeout_ms=500)
    )
    worker = service.WorkerServer(
        service.WorkerConfig(dispatcher.target.removeprefix("grpc://"), heartbeat_interval_ms=100)
    )
    parent.send(dispatcher.target)
    parent.poll(None)
    worker.stop()
