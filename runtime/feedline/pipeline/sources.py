"""Indexed sources: users' objects behind one small interface."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.devices.device import Array
from feedline.errors import ConfigError
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.collate import is_stackable
from feedline.pipeline.deferred import Take
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.nest import unstack
from feedline.pipeline.overlap import Overlap
from feedline.pipeline.transient import is_transient, with_retries

_ARRAY_TYPES = (np.ndarray, np.memmap)
_SEQUENCES = (list, tuple, range)


class Source:
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, dataset: Any, size: int, pure: bool) -> None:
        self.dataset = dataset
        self.size = whole_number("the source's length", size)
        self.pure = pure
        self.name = f"source({type(dataset).__qualname__})"
        self._overlap = Overlap() if pure and type(dataset) not in _SEQUENCES else None

    def fingerprint(self) -> Fingerprint:
        """What decides the records, beyond their number."""
        return {}

    def where(self, record: int) -> str | None:
        """The record's file and place, if it has one."""
        return None

    def read(self, record: int) -> Any:
        try:
            return self.dataset[record]
        except Exception as error:
            # A second try of an impure source would find the generators drawn from.
            if not (self.pure and is_transient(error)):
                raise
        return with_retries(lambda: self.dataset[record])

    def reads(self, records: list[int]) -> Iterator[Callable[[], Any]]:
        """For each record, a function that gives it. Call each before taking the next."""
        if self._overlap:
            return self._overlap.reads(self.read, records)
        return (functools.partial(self.read, record) for record in records)

    def read_many(self, records: list[int]) -> list[Any] | None:
        """The records in one call, if the source offers that and is pure."""
        if not (self.pure and hasattr(self.dataset, "__getitems__")):
            return None
        return list(self.dataset.__getitems__(records))


class ArraySource(Source):
    """An array, or a dict of arrays that holds one column each. Batches are gathered with no Python loop."""

    dataset: Array | dict[str, Array]

    def __init__(self, dataset: Array | dict[str, Array]) -> None:
        columns = list(dataset.values()) if isinstance(dataset, dict) else [dataset]
        super().__init__(dataset, len(columns[0]), pure=True)
        self.record_bytes = sum(column[:1].nbytes for column in columns)
        self.gathers = all(is_stackable(column.dtype) and column.dtype.isnative for column in columns)

    def read(self, record: int) -> Any:
        return self.read_many([record])[0]

    def read_many(self, records: list[int]) -> list[Any]:
        # Indexing by a list copies, so a stage that works in place cannot spoil the source.
        if isinstance(self.dataset, dict):
            return unstack({name: column[records] for name, column in self.dataset.items()})
        return unstack(self.dataset[records])

    def gather(self, records: NDArray[np.int64]) -> Take | dict[str, Take]:
        """What the default collate would make of these records. Needs `gathers`."""
        if isinstance(self.dataset, dict):
            return {name: Take(column, records) for name, column in self.dataset.items()}
        return Take(self.dataset, records)


def open_source(dataset: Any, pure: bool) -> Source:
    if type(dataset) in _ARRAY_TYPES and dataset.ndim:
        return ArraySource(np.asarray(dataset))
    if isinstance(dataset, Mapping) and any(isinstance(key, str) for key in dataset):
        return ArraySource(_columns(dataset))
    if isinstance(dataset, str | os.PathLike):
        raise ConfigError(f"source takes a dataset, not a name or a path such as {dataset!r}")
    if isinstance(dataset, type):
        raise ConfigError(f"source takes a dataset, not the class {dataset.__name__}; make one first")
    try:
        size = len(dataset) if hasattr(dataset, "__getitem__") else None
    except TypeError:
        size = None
    if size is None:
        raise ConfigError(
            "source needs an object with __len__ and __getitem__, or a dataset that can be iterated again "
            f"and again, not this {type(dataset).__qualname__}; for a generator, use stream(shards, read)"
        )
    is_tensor = hasattr(dataset, "__dlpack__")
    return Source(dataset, size, pure or is_tensor or type(dataset) in _SEQUENCES)


def _columns(table: Mapping[Any, Any]) -> dict[str, Array]:
    for name, column in table.items():
        if not isinstance(name, str) or type(column) not in _ARRAY_TYPES or not column.ndim:
            raise ConfigError(
                f"a dict given to source must map names to NumPy arrays, but {name!r} is of type "
                f"{type(column).__qualname__}"
            )
    lengths = {name: len(column) for name, column in table.items()}
    if len(set(lengths.values())) > 1:
        raise ConfigError(f"the source's columns differ in length: {lengths}")
    return {name: np.asarray(column) for name, column in table.items()}
