"""Joins lanes' blocks along their rows, and cuts a batch between rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.devices.device import Array
from feedline.pipeline.collate import is_stackable
from feedline.pipeline.nest import FieldError, Path
from feedline.pipeline.plan import Collation

JOIN = "join"
"""As errors name it."""

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_ADVICE = (
    "each lane collates a block of its own, so give every field an entry for each row and one shape, "
    "or keep rows ragged with collate=list"
)


class Part(NamedTuple):
    data: Any
    rows: int


def join(parts: Sequence[Part], collation: Collation, allocate: Allocate = np.empty) -> Any:
    values, rows = [part.data for part in parts], [part.rows for part in parts]
    if len(values) == 1:
        return values[0]
    if collation == "list":
        return list(itertools.chain.from_iterable(values))
    return _join(values, rows, (), collation, allocate)


def join_stacked(blocks: Sequence[dict[str, Any]], rows: int, allocate: Allocate) -> dict[str, Any]:
    """Each field has the steps first: in an array, or in a list."""
    _require_same_keys(blocks, ())
    joined: dict[str, Any] = {}
    for name in blocks[0]:
        values = [block[name] for block in blocks]
        if all(isinstance(value, np.ndarray) for value in values):
            joined[name] = _concatenate(values, 1, (name,), allocate)
        else:
            steps = zip(*values, strict=True)
            joined[name] = [
                _join(list(step), [rows] * len(step), (name,), "default", allocate) for step in steps
            ]
    return joined


def cut(part: Part, rows: int, collation: Collation) -> tuple[Part, Part]:
    """The first `rows` rows, and the rest."""
    head, tail = (
        part.data[piece] if collation == "list" else _cut(part.data, part.rows, piece, (), collation)
        for piece in (slice(rows), slice(rows, None))
    )
    return Part(head, rows), Part(tail, part.rows - rows)


def _join(values: list[Any], rows: list[int], path: Path, collation: Collation, allocate: Allocate) -> Any:
    def join_field(key: object, items: Sequence[Any]) -> Any:
        return _join(list(items), rows, (*path, key), collation, allocate)

    kinds = set(map(type, values))
    if kinds == {dict}:
        _require_same_keys(values, path)
        return {key: join_field(key, [each[key] for each in values]) for key in values[0]}
    if kinds == {type(None)}:
        return None
    if kinds in ({list}, {tuple}) and _hold_fields(values, rows, path, collation):
        return type(values[0])(itertools.starmap(join_field, enumerate(zip(*values, strict=True))))
    if kinds == {np.ndarray} and [each.shape[:1] for each in values] == [(count,) for count in rows]:
        return _concatenate(values, 0, path, allocate)
    # A field that has a None in some rows is a list in their blocks, and an array in the others.
    flat = itertools.chain.from_iterable(map(_rows_of, values, rows, itertools.repeat(path)))
    return tuple(flat) if kinds == {tuple} else list(flat)


def _cut(value: Any, rows: int, piece: slice, path: Path, collation: Collation) -> Any:
    if isinstance(value, dict):
        return {key: _cut(item, rows, piece, (*path, key), collation) for key, item in value.items()}
    if isinstance(value, list | tuple) and _hold_fields([value], [rows], path, collation):
        return type(value)(_cut(item, rows, piece, (*path, at), collation) for at, item in enumerate(value))
    if value is None:
        return None
    _require_rows(value, rows, path)
    return value[piece]


def _hold_fields(values: list[Any], rows: list[int], path: Path, collation: Collation) -> bool:
    """Whether these lists or tuples are like (images, labels), and not an item for each row."""
    lengths = [len(value) for value in values]
    if len(set(lengths)) > 1 or lengths != rows:
        return len(set(lengths)) == 1
    if not all(_is_batched(item, rows[0]) for value in values for item in value):
        return False
    # They can be read both ways. The default collate makes a list of rows only of text and the like.
    if collation == "default" or (not path and isinstance(values[0], tuple)):
        return True
    if rows[0] == 1:
        return False
    raise FieldError(
        path,
        f"has {rows[0]} items of length {rows[0]} in a block of {rows[0]} rows, so it is not clear which "
        "are the rows; use a dict for fields and an array for rows, or choose another number of lanes",
    )


def _is_batched(value: Any, rows: int) -> bool:
    if isinstance(value, dict):
        return all(_is_batched(item, rows) for item in value.values())
    if isinstance(value, list | tuple):
        return len(value) == rows or all(_is_batched(item, rows) for item in value)
    return isinstance(value, np.ndarray) and value.shape[:1] == (rows,) and is_stackable(value.dtype)


def _rows_of(value: Any, rows: int, path: Path) -> Sequence[Any]:
    if isinstance(value, dict):
        fields = {key: _rows_of(item, rows, (*path, key)) for key, item in value.items()}
        return [{key: each[row] for key, each in fields.items()} for row in range(rows)]
    _require_rows(value, rows, path)
    return value if isinstance(value, list | tuple) else list(value)


def _require_rows(value: Any, rows: int, path: Path) -> None:
    if isinstance(value, np.ndarray):
        found, fits = f"has shape {value.shape}", value.shape[:1] == (rows,)
    elif isinstance(value, list | tuple):
        found, fits = f"has length {len(value)}", len(value) == rows
    else:
        found, fits = f"is a single {type(value).__name__}", False
    if not fits:
        raise FieldError(path, f"{found} in a block of {rows} rows; {_ADVICE}")


def _require_same_keys(values: Sequence[dict[Any, Any]], path: Path) -> None:
    keys = values[0].keys()
    for value in values:
        if value.keys() != keys:
            raise FieldError(path, f"has the keys {list(keys)} in one lane but {list(value)} in another")


def _concatenate(arrays: list[Array], axis: int, path: Path, allocate: Allocate) -> Array:
    shapes = sorted({array.shape[axis + 1 :] for array in arrays})
    if len(shapes) > 1:
        raise FieldError(
            path, f"has rows of shape {shapes[0]} in one lane but {shapes[1]} in another; {_ADVICE}"
        )
    dtypes = {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind in "iu" for each in dtypes):
        raise FieldError(path, "mixes integers that fit no one dtype; make them all np.int64 or np.uint64")
    shape = (*arrays[0].shape[:axis], sum(array.shape[axis] for array in arrays), *shapes[0])
    return np.concatenate(arrays, axis, allocate(shape, dtype))
