"""One Arrow type for each column of a set of Parquet files."""

from typing import Any

import pyarrow as pa

from feedline.errors import ConfigError, DataError
from feedline.formats.arrow_values import describe
from feedline.formats.columns import require_columns
from feedline.formats.files import File


def common_types(tables: list[tuple[File, Any]], names: list[str], exactly: bool) -> dict[str, Any]:
    """A file in which a column is all null may not know its type, and then agrees with any."""
    first: dict[str, tuple[File, Any, str]] = {}
    seen: set[int] = set()
    for file, schema in tables:
        if id(schema) in seen:
            continue
        require_columns(file, names, schema.names, DataError if seen else ConfigError, exactly)
        seen.add(id(schema))
        for name in names:
            if schema.get_field_index(name) < 0:
                raise DataError(f"{file.name} has several columns named {name!r}")
            kind = schema.field(name).type
            try:
                described = describe(kind)
            except ValueError as error:
                raise DataError(f"{file.name}: column {name!r} {error}") from None
            if not pa.types.is_null(kind):
                other, _, expected = first.setdefault(name, (file, kind, described))
                if described != expected and (merged := _merged(first[name][1], kind)):
                    first[name] = other, merged, describe(merged)
                elif described != expected:
                    raise DataError(
                        f"column {name!r} is {expected} in {other.name}, but {described} in {file.name}"
                    )
    return {name: first[name][1] if name in first else None for name in names}


def lacks_a_type(kind: Any) -> bool:
    """As a column of lists does that are all empty."""
    return pa.types.is_null(kind) or any(lacks_a_type(kind.field(at).type) for at in range(kind.num_fields))


def _merged(one: Any, other: Any) -> Any:
    """The type that fills in what either lacks, if they differ in nothing else."""
    if not (lacks_a_type(one) or lacks_a_type(other)):
        return None
    try:
        return pa.unify_schemas([pa.schema([("", kind)]) for kind in (one, other)]).field(0).type
    except pa.ArrowException:
        return None


def fill_scalar(name: str, value: Any, kind: Any) -> Any:
    try:
        return pa.scalar(value, kind.value_type if kind and pa.types.is_dictionary(kind) else kind)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ConfigError(f"fill has {value!r} for column {name!r}, whose type is {kind}: {error}") from None
