"""What the stages of one step put out, as named arrays."""

import fnmatch
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from feedline.pipeline.deferred import Array
from feedline.pipeline.nest import MAX_DEPTH, FieldError, detach, to_plain
from feedline.pipeline.observer import Observer


@dataclass
class Field:
    """One leaf of one stage's output."""

    # One array for each record, or, after collate, a single one for the batch.
    arrays: list[Array] = field(default_factory=list)
    records: list[int] = field(default_factory=list)

    def stacked(self) -> Array | None:
        """The whole step's values, unless they are ragged."""
        if not self.records:
            return self.arrays[0]
        alike = len({(array.shape, array.dtype) for array in self.arrays}) == 1
        return np.stack(self.arrays) if alike else None


class StepRecording(Observer):
    """Copies each watched stage's output as it is made, before a later stage can change it."""

    def __init__(self, stages: Sequence[str], patterns: Sequence[str] = ()) -> None:
        self.watched = [
            name
            for name in stages
            if not patterns or any(fnmatch.fnmatchcase(name, each) for each in patterns)
        ]
        self.records: list[int] = []
        self.stages: dict[str, dict[str, Field]] = {}

    def chose(self, records: Sequence[int]) -> None:
        self.records = list(records)

    def passed(self, stage: str, value: Any, record: int | None = None) -> None:
        if stage not in self.watched:
            return
        fields = self.stages.setdefault(stage, {})
        for name, array in named_arrays(value):
            entry = fields.setdefault(name, Field())
            entry.arrays.append(array)
            entry.records += [] if record is None else [record]


def named_arrays(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Array]]:
    """A copy of each leaf under its path, such as `image` or `boxes/0`. Text comes as arrays of objects."""
    if isinstance(value, Mapping) and len(path) < MAX_DEPTH:
        for key, item in value.items():
            yield from named_arrays(item, (*path, str(key)))
    elif isinstance(value, list | tuple) and not _is_column(value) and len(path) < MAX_DEPTH:
        for index, item in enumerate(value):
            yield from named_arrays(item, (*path, str(index)))
    else:
        yield "/".join(path) or "value", _to_array(value)


def _is_column(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    return isinstance(items, list) and (kinds <= {bool, int, float} or kinds <= {str, bytes, type(None)})


def _to_array(leaf: Any) -> Array:
    try:
        plain = detach(to_plain(leaf))
    except FieldError:
        plain = f"<{type(leaf).__qualname__}>"
    first = plain[0] if isinstance(plain, list) and plain else plain
    # NumPy's own string dtypes would strip trailing zero bytes.
    return np.array(plain, object) if first is None or isinstance(first, str | bytes) else np.asarray(plain)


def save_batch(path: Path, batch: Any) -> None:
    """As an .npz file that loads without pickle."""
    arrays: dict[str, Array] = {}
    for name, array in named_arrays(batch):
        if array.dtype.hasobject and any(isinstance(item, bytes) for item in array.flat):
            # NumPy's byte strings lose trailing zeros.
            arrays |= {
                f"{name}/{row}": np.frombuffer(item or b"", np.uint8) for row, item in enumerate(array.flat)
            }
        else:
            arrays[name] = array.astype(str) if array.dtype.hasobject else array
    # np.savez would take a field named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
