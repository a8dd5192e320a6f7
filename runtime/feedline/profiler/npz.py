"""Saves recorded batches as a NumPy archive."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from feedline.devices.device import Array
from feedline.profiler.tensors import Field


def save_batches(path: Path, batches: Mapping[str, dict[str, Field]]) -> None:
    """As an .npz file that loads without pickle. Each batch's names begin with its key."""
    # np.savez would take a field named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for prefix, fields in batches.items():
            for name, field in fields.items():
                for row, array in field.arrays.items():
                    for key, plain in _without_objects(
                        prefix + (name if row is None else f"{name}/{row}"), array
                    ):
                        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                            np.lib.format.write_array(member, plain, allow_pickle=False)


def _without_objects(name: str, array: Array) -> Iterator[tuple[str, Array]]:
    if not array.dtype.hasobject:
        yield name, array
    elif all(isinstance(item, str) for item in array.flat):
        yield name, array.astype(str)
    else:
        # An entry for each item: None is left out, and NumPy's byte strings would lose trailing zeros.
        for index, item in enumerate(array.flat):
            if item is not None:
                plain = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else np.array(item)
                yield f"{name}/{index}" if array.ndim else name, plain
