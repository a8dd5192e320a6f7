"""How lanes share Parquet files. Sizes are in rows, a piece is a range of them, and a mark is a row."""

import functools
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.devices.device import Array
from feedline.errors import ConfigError, DataError
from feedline.formats.arrow_values import to_column
from feedline.formats.columns import require_columns
from feedline.formats.files import BLOCK_BYTES, File, LocalFile, map_files
from feedline.formats.identity import digest, identify
from feedline.formats.limits import check_expansion, too_large
from feedline.formats.parquet_types import common_types, fill_scalar, lacks_a_type
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.nest import detach
from feedline.pipeline.shards import Mark, Piece, Shards, Slab
from feedline.pipeline.transient import is_transient

_SLAB_BYTES = 1 << 20
# For each column of each lane.
_BUFFER_BYTES, _REQUEST_BYTES = 16 << 10, 1 << 20
_FOOTERS_KEPT = 16
_PROBED_ROWS = 8
# Arrow cannot begin in the middle of a row group. So where many lanes each want a little of one, it is
# decoded once, and each copies its part.
_MAX_SHARED_BYTES = 256 << 20
_MAX_PART_BYTES = 16 << 20
_MAX_PART_SHARE = 1 / 3


class _Group(NamedTuple):
    number: int
    start: int
    stop: int
    row_bytes: int
    """Roughly, in memory, for the chosen columns."""


class RowSlab(Slab):
    def __init__(self, file: File, start: int, columns: dict[str, Array]) -> None:
        self.mark = (start,)
        self._file = file
        self._columns = columns
        self._rows = len(next(iter(columns.values())))

    def __len__(self) -> int:
        return self._rows

    def record(self, index: int) -> dict[str, Any]:
        return {name: detach(column[index]) for name, column in self._columns.items()}

    def where(self, index: int) -> str:
        return f"{self._file.name}, row {self.mark[0] + index}"

    def columns(self) -> dict[str, Array]:
        return self._columns


class ParquetShards(Shards):
    name = "read_parquet"

    def __init__(
        self, files: list[File], columns: list[str] | None, fill: Mapping[str, Any], max_record_bytes: int
    ) -> None:
        self._files = files
        self._max_record_bytes = max_record_bytes
        self._footer = functools.lru_cache(_FOOTERS_KEPT)(self._read_footer)
        self._lock = threading.Lock()
        self._shared: tuple[File, int, Any] | None = None
        schemas: dict[bytes, Any] = {}

        def summarize(file: File) -> tuple[int, Any]:
            with _reading(file):
                opened = pq.ParquetFile(file.open(ahead=False))
            schema = opened.schema_arrow.remove_metadata()
            return opened.metadata.num_rows, schemas.setdefault(schema.serialize().to_pybytes(), schema)

        summaries = map_files(summarize, files)
        self.sizes = [rows for rows, _ in summaries]
        # Writers often give an empty file no columns, or no types.
        tables = [(file, schema) for file, (rows, schema) in zip(files, summaries, strict=True) if rows]
        self._names: list[str] = columns or (tables[0][1].names if tables else [])
        self._types = types = common_types(tables, self._names, exactly=columns is None)
        if tables:
            require_columns(tables[0][0], list(fill), self._names, ConfigError)
        self._fill = {name: fill_scalar(name, fill[name], types[name]) for name in fill if name in types}
        rows = digest(b"%d" % size for size in self.sizes)
        self._fingerprint = {"format": self.name, "records": sum(self.sizes), **identify(files), "rows": rows}

    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    def can_enter(self, shard: int) -> bool:
        return True

    def read(self, piece: Piece, mark: Mark | None) -> Generator[Slab, None, None]:
        file, row = self._files[piece.shard], mark[0] if mark else piece.start
        # What is kept from an earlier epoch would hide that the file has changed.
        file.head()
        with _reading(file):
            metadata, groups = self._footer(file)
            # Reading ahead in large row groups would fetch columns that nobody wants.
            opened = _open(file, metadata, ahead=file.size <= 2 * BLOCK_BYTES * len(groups))
            for group in groups:
                if group.start <= row < (stop := min(group.stop, piece.stop)):
                    for batch in self._batches(file, opened, group, row - group.start, stop - row):
                        yield RowSlab(file, row, {name: self._column(batch, name) for name in self._names})
                        row += batch.num_rows
        if row < piece.stop:
            raise DataError(f"{file.name} is damaged: it ends at row {row}, before its footer says")

    def _column(self, batch: Any, name: str) -> Array:
        array = batch.column(name)
        if array.type != self._types[name] and lacks_a_type(array.type) and self._types[name] is not None:
            array = array.cast(self._types[name])
        if array.null_count and name in self._fill:
            array = array.cast(self._fill[name].type).fill_null(self._fill[name])
        return to_column(array)

    def _batches(self, file: File, opened: Any, group: _Group, skip: int, count: int) -> Iterator[Any]:
        rows, slab_rows = group.stop - group.start, max(1, _SLAB_BYTES // group.row_bytes)
        if (
            count < _MAX_PART_SHARE * rows
            and count * group.row_bytes <= _MAX_PART_BYTES
            and rows * group.row_bytes <= _MAX_SHARED_BYTES
        ):
            with self._lock:
                if not self._shared or self._shared[:2] != (file, group.number):
                    self._shared = None
                    table = opened.read_row_group(group.number, self._names, use_threads=False)
                    self._shared = file, group.number, table
                part = self._shared[2].slice(skip, count)
            copies = [pa.concat_arrays(column.chunks) for column in part.columns]
            yield from pa.table(copies, names=part.column_names).to_batches(slab_rows)
            return
        if count >= _MAX_PART_SHARE * rows and rows * group.row_bytes <= _MAX_PART_BYTES:
            # Open decoders would hold as much, and lose their place in the cache to other lanes'.
            table = opened.read_row_group(group.number, self._names, use_threads=False)
            yield from table.slice(skip, count).to_batches(slab_rows)
            return
        for batch in opened.iter_batches(slab_rows, [group.number], self._names, use_threads=False):
            if skip < batch.num_rows:
                yield batch.slice(skip, count)
                count -= batch.num_rows - skip
            if count <= 0:
                return
            skip = max(0, skip - batch.num_rows)

    def _read_footer(self, file: File) -> tuple[Any, list[_Group]]:
        metadata = pq.read_metadata(file.open(ahead=False))
        leaves = _leaves(metadata.schema, self._names)
        groups, start, expanded = [], 0, 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if rows := group.num_rows:
                chunks = [group.column(index) for index in leaves]
                size = sum(chunk.total_uncompressed_size for chunk in chunks)
                # Runs and dictionaries make values look smaller than they will be.
                row_bytes = max(size, 4 * sum(chunk.num_values for chunk in chunks)) // rows
                groups.append(_Group(number, start, start + rows, max(1, row_bytes)))
                start, expanded = start + rows, expanded + size
        self._check_rows(file, groups)
        check_expansion(file.name, file.size, expanded, self._max_record_bytes)
        if groups and any(metadata.schema.column(index).physical_type == "BYTE_ARRAY" for index in leaves):
            # Nothing in a footer says how long the strings of a dictionary are.
            batches = _open(file, metadata, ahead=False).iter_batches(
                _PROBED_ROWS, [groups[0].number], self._names, use_threads=False
            )
            first = next(batches)
            least = first.nbytes // first.num_rows
            groups = [group._replace(row_bytes=max(least, group.row_bytes)) for group in groups]
            self._check_rows(file, groups)
        return metadata, groups

    def _check_rows(self, file: File, groups: list[_Group]) -> None:
        for group in groups:
            if group.row_bytes > self._max_record_bytes:
                raise too_large(f"{file.name}, row group {group.number}", self._max_record_bytes)


def _open(file: File, metadata: Any, ahead: bool) -> Any:
    return pq.ParquetFile(
        file.open(ahead=ahead),
        metadata=metadata,
        buffer_size=_BUFFER_BYTES if ahead or isinstance(file, LocalFile) else _REQUEST_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _leaves(schema: Any, names: list[str]) -> list[int]:
    """Parquet's own columns, of which a nested one has several."""
    prefixes = tuple(f"{name}." for name in names)
    return [index for index in range(len(schema)) if f"{schema.column(index).path}.".startswith(prefixes)]


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_transient(error) or isinstance(error, MemoryError | PermissionError):
            raise
        raise DataError(f"{file.name} is truncated, damaged or not Parquet: {error}") from error
