"""Grain, with worker processes that batch, and no reading threads, as it advises for data at hand."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import grain
import numpy as np
from absl import flags

from benchmarks.peers import work
from benchmarks.peers.contender import Batches
from benchmarks.workloads import SOURCE_BYTES, ready_steps

_NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
_BUFFERED = 4


@contextmanager
def running(workers: int) -> Iterator[None]:
    flags.FLAGS.mark_as_parsed()
    yield


def _iterator(dataset: Any, workers: int) -> Any:
    batches = dataset.to_iter_dataset(_NO_THREADS) if isinstance(dataset, grain.MapDataset) else dataset
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(workers, _BUFFERED)))


def _read(dataset: Any, workers: int) -> Batches:
    with closing(_iterator(dataset, workers)) as batches:
        yield from batches


# The worker makes the array for itself, so that it is not pickled.
_steps = functools.cache(ready_steps)


def _step(row_bytes: int, rows: int, index: int) -> np.ndarray:
    return _steps(row_bytes, rows)[index]


def ready(row_bytes: int, rows: int, network: bool) -> Batches:
    indices = grain.MapDataset.range(SOURCE_BYTES // (row_bytes * rows))
    return _read(indices.map(functools.partial(_step, row_bytes, rows)).repeat(), 1)


def _shuffled(source: Any, epochs: int) -> Any:
    return grain.MapDataset.source(source).seed(0).shuffle().repeat(epochs)


def _photos(root: str, epochs: int) -> Any:
    return _shuffled(work.photo_paths(root), epochs).random_map(work.load_photo).batch(work.PHOTO_BATCH)


def photos(root: str, workers: int, epochs: int) -> Batches:
    yield from _read(_photos(root, epochs), workers)


def fashion_records(root: str, workers: int, epochs: int) -> Batches:
    records = _shuffled(work.Rows(work.fashion(root)), epochs)
    return _read(records.random_map(work.flip_record).batch(work.FASHION_BATCH), workers)


def fashion_batches(root: str, workers: int, epochs: int) -> Batches:
    rows = work.Rows(work.fashion(root))
    indices = _shuffled(range(len(rows)), epochs).batch(work.FASHION_BATCH, batch_fn=np.array)
    return _read(indices.map(rows.__getitem__).random_map(work.flip_batch), workers)


def _shard(path: str) -> Any:
    return grain.MapDataset.source(list(work.documents([path]))).to_iter_dataset(_NO_THREADS)


def tokens(root: str, workers: int, epochs: int) -> Batches:
    shards = grain.MapDataset.source(work.text_paths(root)).repeat(epochs).map(_shard)
    documents = grain.experimental.InterleaveIterDataset(shards, cycle_length=1).map(work.Tokenise(root))
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"tokens": work.ROW_TOKENS})
    return _read(rows.batch(work.TOKEN_BATCH), workers)


def checkpoint(root: str, workers: int, steps: int) -> Any:
    with closing(_iterator(_photos(root, 1), workers)) as batches:
        for _ in itertools.islice(batches, steps):
            pass
        return batches.get_state()


def resume(root: str, workers: int, state: Any) -> Batches:
    with closing(_iterator(_photos(root, 1), workers)) as batches:
        batches.set_state(state)
        yield from batches
