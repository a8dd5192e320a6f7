"""Parquet."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.extras import require_extra
from feedline.formats.columns import checked_fill, checked_names
from feedline.formats.limits import MAX_RECORD_BYTES
from feedline.formats.listing import Paths, StorageOptions, list_files
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.builder import Pipeline, from_shards
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit

_NAMES = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    fill: Mapping[str, Any] | None = None,
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """A stream with a dict for each row. Only `columns` are read, by default all.

    A null is `None`, unless `fill` has a value for its column.
    """
    require_extra("parquet", "pyarrow", "read_parquet")
    from feedline.formats.row_groups import ParquetShards

    limit, columns = skip_limit(on_error, max_errors), checked_names("columns", columns)
    fill = checked_fill(fill)
    max_record_bytes = whole_number("max_record_bytes", max_record_bytes, 1)
    files = list_files(paths, _NAMES, storage_options)
    return from_shards(ParquetShards(files, columns, fill, max_record_bytes), limit)
