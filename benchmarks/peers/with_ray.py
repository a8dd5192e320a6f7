"""Ray Data on one node, with blocks of many batches, read without a copy where it can."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.peers import work
from benchmarks.peers.contender import Batches
from benchmarks.workloads import ready_steps

# Read as Ray is imported. The second keeps it on loopback.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray.data

_BLOCK_BYTES = 16 << 20
_STORE_BYTES = 2 << 30
_BLOCKS_PER_WORKER = 4


@contextmanager
def running(workers: int) -> Iterator[None]:
    # Even with usage reports off, Ray asks each cloud's metadata server where it is, unless this file says.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        ray.init(
            "local",
            num_cpus=workers,
            resources={"TPU": 0},
            object_store_memory=_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=home,
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        try:
            yield
        finally:
            ray.shutdown()


def _blocks_of(size: int) -> AbstractContextManager[object]:
    """For the datasets that are made within."""
    return mock.patch.object(ray.data.DataContext.get_current(), "target_max_block_size", size)


def ready(row_bytes: int, rows: int, network: bool) -> Batches:
    def blocks(_: Any) -> Iterator[work.Record]:
        steps = ready_steps(row_bytes, rows)
        count = max(1, _BLOCK_BYTES // steps[0].nbytes)
        while True:
            for first in range(0, len(steps) - count + 1, count):
                yield {"step": steps[first : first + count]}

    # Blocks are cut into steps by Ray, as they are when it reads files.
    with _blocks_of(_BLOCK_BYTES):
        dataset = ray.data.range(1).map_batches(blocks)
    for batch in dataset.iter_batches(batch_size=1, prefetch_batches=2):
        yield batch["step"]


def _blocks(columns: work.Record, workers: int, epochs: int) -> Any:
    """Shuffled here, since Ray's own full shuffle would cost it more than the work."""
    rng, rows = np.random.default_rng(0), work.Rows(columns)
    orders = np.concatenate([rng.permutation(len(rows)) for _ in range(epochs)])
    parts = np.array_split(orders, _BLOCKS_PER_WORKER * workers * epochs)
    stored = ray.put(rows)
    return ray.data.from_numpy(parts).map_batches(lambda part: ray.get(stored)[part["data"]], batch_size=None)


def _with_rng(augment: Callable[[Any, np.random.Generator], work.Record]) -> Callable[[Any], work.Record]:
    rng = np.random.default_rng()
    return lambda value: augment(value, rng)


def photos(root: str, workers: int, epochs: int) -> Batches:
    paths = np.random.default_rng(0).permutation(work.photo_paths(root) * epochs).tolist()
    load = _with_rng(lambda row, rng: work.load_photo(row["item"], rng))
    dataset = ray.data.from_items(paths, override_num_blocks=-(-len(paths) // work.PHOTO_BATCH))
    yield from dataset.map(load).iter_batches(batch_size=work.PHOTO_BATCH)


def fashion_records(root: str, workers: int, epochs: int) -> Batches:
    dataset = _blocks(work.fashion(root), workers, epochs).map(_with_rng(work.flip_record))
    yield from dataset.iter_batches(batch_size=work.FASHION_BATCH)


def fashion_batches(root: str, workers: int, epochs: int) -> Batches:
    dataset = _blocks(work.fashion(root), workers, epochs)
    flipped = dataset.map_batches(_with_rng(work.flip_batch), batch_size=None, zero_copy_batch=True)
    yield from flipped.iter_batches(batch_size=work.FASHION_BATCH)


def tokens(root: str, workers: int, epochs: int) -> Batches:
    paths = work.text_paths(root) * epochs

    def packed(task: work.Record) -> Iterator[work.Record]:
        (index,) = task["id"]
        yield from work.pack(map(work.Tokenise(root), work.documents(paths[index::workers])))

    # A task for each worker, so that each loads the tokenizer once.
    with _blocks_of(_BLOCK_BYTES // 4):
        dataset = ray.data.range(workers, override_num_blocks=workers).map_batches(packed, batch_size=None)
    yield from dataset.iter_batches(batch_size=work.TOKEN_BATCH)
