"""The default way from a list of records to a batch."""

from typing import Any

import numpy as np

from feedline.devices.copies import to_host
from feedline.devices.device import Array
from feedline.devices.handle import TensorHandle
from feedline.pipeline.deferred import Stack
from feedline.pipeline.nest import NUMPY_NUMBERS, FieldError, Path, to_plain

_NUMBERS = (bool, int, float, complex, np.generic)
_RAGGED_ADVICE = "make the rows alike, or keep them ragged with collate=list"


def collate(records: list[Any]) -> Any:
    """Stack numeric leaves, and gather the others in lists. Large arrays come back deferred."""
    return _join([to_plain(record) for record in records], ())


def is_stackable(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "US" and not dtype.hasobject


def _join(values: list[Any], path: Path) -> Any:
    kinds = set(map(type, values))
    if TensorHandle in kinds:
        return _join([to_host(value) if isinstance(value, TensorHandle) else value for value in values], path)
    if kinds == {int}:
        return _integers(values, path)
    if kinds == {dict}:
        return _join_dicts(values, path)
    if kinds == {np.ndarray} and is_stackable(values[0].dtype) and len({each.dtype for each in values}) == 1:
        return _stack(values, path)
    if len(kinds) == 1 and kinds <= NUMPY_NUMBERS:
        return np.array(values, type(values[0]))
    if all(map(_is_numeric, values)):
        return _stack(values, path)
    if kinds <= {list, tuple}:
        _require_alike([len(value) for value in values], "length", path)
        columns = enumerate(zip(*values, strict=True))
        return type(values[0])(_join(list(column), (*path, index)) for index, column in columns)
    return values


def _is_numeric(value: Any) -> bool:
    """A list of numbers counts as an array, since that is how token ids and boxes usually come."""
    if type(value) is list:
        return all(type(item) in (int, float) or _is_listed_number(item) for item in value)
    if isinstance(value, np.ndarray):
        return is_stackable(value.dtype)
    return isinstance(value, _NUMBERS)


def _is_listed_number(item: Any) -> bool:
    return not isinstance(item, np.ndarray) and _is_numeric(item)


def _join_dicts(values: list[dict[Any, Any]], path: Path) -> dict[Any, Any]:
    keys = values[0].keys()
    for row, value in enumerate(values):
        if value.keys() != keys:
            raise FieldError(
                path, f"has the keys {list(keys)} in row 0 but {list(value)} in row {row}; {_RAGGED_ADVICE}"
            )
    return {key: _join([value[key] for value in values], (*path, key)) for key in keys}


def _integers(values: list[int], path: Path) -> Array:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        # Left to itself, NumPy would round them to floats.
        raise FieldError(path, "holds an int that does not fit int64; return np.uint64 or a str") from None


def _stack(values: list[Any], path: Path) -> Array | Stack:
    try:
        rows = [np.asarray(value) for value in values]
    except ValueError:
        raise FieldError(path, f"holds lists of unequal lengths; {_RAGGED_ADVICE}") from None
    _require_alike([row.shape for row in rows], "shape", path)
    dtype = np.result_type(*{row.dtype for row in rows})
    if dtype.hasobject:
        raise FieldError(path, "holds numbers that fit no one dtype")
    if dtype == np.float64 and _all_integers(values):
        raise FieldError(path, "mixes integers that fit no one dtype; make them all np.int64 or np.uint64")
    return Stack(rows, dtype) if rows[0].ndim else np.array(rows, dtype)


def _all_integers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_all_integers, value))
    return isinstance(value, int) or np.asarray(value).dtype.kind in "iu"


def _require_alike(measures: list[Any], name: str, path: Path) -> None:
    for row, measure in enumerate(measures):
        if measure != measures[0]:
            raise FieldError(
                path, f"has {name} {measures[0]} in row 0 but {measure} in row {row}; {_RAGGED_ADVICE}"
            )
