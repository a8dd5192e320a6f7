"""CSV, and its kin with semicolons, tabs or bars."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from feedline.errors import BadRecordError, ConfigError, DataError
from feedline.formats.columns import checked_fill, checked_names, require_columns
from feedline.formats.compression import SUFFIX
from feedline.formats.csv_dialect import OpenQuoteError
from feedline.formats.csv_header import Layout, find_layout
from feedline.formats.csv_types import TYPES, Sight, classify, converter, infer_type
from feedline.formats.files import File
from feedline.formats.framing import Raw
from feedline.formats.limits import MAX_RECORD_BYTES
from feedline.formats.listing import Paths, StorageOptions, list_files
from feedline.formats.splitting import split
from feedline.formats.survey import survey
from feedline.formats.text import TextFormat, checked_types, decode, is_ended
from feedline.pipeline.arguments import require_choice, whole_number
from feedline.pipeline.builder import Pipeline, from_shards
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit

_NAMES = re.compile(rf"\.(csv|tsv)({SUFFIX})?$", re.IGNORECASE)
_LINES_FOR_LAYOUT = 100
_BYTES_FOR_LAYOUT = 1 << 20
_LAYOUTS_KEPT = 1024


def read_csv(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, type] | None = None,
    fill: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    quote: str | None = '"',
    decimal: str = ".",
    names: Sequence[str] | None = None,
    skip_rows: int = 0,
    encoding: str = "utf-8",
    count_records: bool = False,
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """A stream with a dict for each row.

    Each column has one type, which `types` gives or the rows show. A missing value is `None`, unless `fill`
    has a value for its column. `names` is for files with no header, and `skip_rows` for lines above it.
    """
    limit, types = skip_limit(on_error, max_errors), checked_types(types, TYPES)
    require_choice("decimal", decimal, (".", ","))
    format = Csv(delimiter, quote, checked_names("names", names), skip_rows, encoding, max_record_bytes)
    files = list_files(paths, _NAMES, storage_options)
    format.learn_columns(files, checked_names("columns", columns), types, checked_fill(fill), decimal)
    return from_shards(split(format, files, count_records), limit)


class Csv(TextFormat):
    """A line end may be inside quotes, so no row can be found without reading those before it."""

    name = "read_csv"

    def __init__(
        self,
        delimiter: str | None,
        quote: str | None,
        names: list[str] | None,
        skip_rows: int,
        encoding: str,
        max_record_bytes: int,
    ) -> None:
        super().__init__(encoding, max_record_bytes)
        for argument, value in (("delimiter", delimiter), ("quote", quote)):
            if value is not None and not (isinstance(value, str) and re.fullmatch("[ -~\t\x01\x1f]", value)):
                raise ConfigError(f"{argument} must be one ASCII character or None, not {value!r}")
        if delimiter and delimiter == quote:
            raise ConfigError("delimiter and quote must differ")
        self._delimiter = delimiter
        self._quote = quote
        self._names = names
        self._skip_rows = whole_number("skip_rows", skip_rows)
        self._layout = functools.lru_cache(_LAYOUTS_KEPT)(self._find_layout)
        self._converters: dict[str, Callable[[str], Any]] = {}
        self._takes_all = False

    def options(self) -> Fingerprint:
        own = {"delimiter": self._delimiter, "quote": self._quote, "skip_rows": self._skip_rows}
        return {**super().options(), **own, "header": self._names is None}

    def records(self, file: File, offset: int = 0, line: int = 1) -> Iterator[Raw]:
        if not (layout := self._layout(file)):
            return
        self._require_same_columns(file, layout)
        lines = itertools.dropwhile(lambda raw: raw[1] <= self._skip_rows, self.lines(file, offset, line))
        try:
            for raw in layout.dialect.rows(lines, self.max_record_bytes):
                if raw[1] > layout.header_line:
                    if not is_ended(raw[2]):
                        self._require_complete(file, layout, raw)
                    yield raw
        except OpenQuoteError as error:
            raise DataError(f"{file.name}, line {error.line}: {error}") from None

    def parse(self, file: File, raw: Raw) -> dict[str, Any]:
        cells = self._cells(file, raw)
        return {name: convert(cells[name]) for name, convert in self._converters.items()}

    def learn_columns(
        self,
        files: list[File],
        columns: list[str] | None,
        types: dict[str, type],
        fill: dict[str, Any],
        decimal: str,
    ) -> None:
        layouts = ((file, self._layout(file)) for file in files if file.size)
        file, layout = next(((file, layout) for file, layout in layouts if layout), (None, None))
        if not (file and layout):
            return
        require_columns(file, [*(columns or ()), *types, *fill], layout.names, ConfigError)
        self._takes_all = columns is None
        self._converters = dict.fromkeys(columns or layout.names, str)
        seen = {name: Counter[Sight]() for name in self._converters if name not in types}

        def observe(file: File, raw: Raw) -> list[tuple[str, Sight]]:
            cells = self._cells(file, raw)
            return [(name, classify(cells[name], decimal)) for name in seen]

        for (name, sight), count in survey(self, files, observe).items() if seen else ():
            seen[name][sight] = count
        for name in self._converters:
            kind = types.get(name) or infer_type(name, seen[name], decimal, fill.get(name))
            self._converters[name] = converter(name, kind, decimal, fill.get(name), is_learnt=name in seen)

    def _find_layout(self, file: File) -> Layout | None:
        lines: list[Raw] = []
        try:
            for raw in itertools.islice(self.lines(file, 0, 1), self._skip_rows, None):
                if raw[2].strip(b",;| \t\r\n") or lines:
                    lines.append(raw)
                if len(lines) == _LINES_FOR_LAYOUT or (
                    lines[1:] and raw[0] - lines[0][0] > _BYTES_FOR_LAYOUT
                ):
                    break
            return find_layout(file.name, lines, self._delimiter, self._quote, self._names)
        except OpenQuoteError as error:
            raise DataError(f"{file.name}, line {error.line}: {error}") from None

    def _require_same_columns(self, file: File, layout: Layout) -> None:
        require_columns(file, list(self._converters), layout.names, DataError, exactly=self._takes_all)

    def _cells(self, file: File, raw: Raw) -> dict[str, str]:
        layout = self._layout(file)
        assert layout is not None
        text = decode(raw[2])
        try:
            cells = layout.cells(text)
        except BadRecordError as error:
            if (count := len(raw[2].splitlines())) > 1:
                # To skip it would be to lose every row that a stray quote has swallowed.
                where = self.where(file, *raw[:2])
                raise DataError(f"{where}: a quote joins {count} lines, and then {error}") from None
            raise
        if len(cells) > 1 and cells == layout.names:
            raise BadRecordError("the row repeats the header")
        return dict(zip(layout.names, cells, strict=True))

    def _require_complete(self, file: File, layout: Layout, raw: Raw) -> None:
        with suppress(BadRecordError):
            if (count := len(layout.dialect.cells(raw[2].decode(errors="replace")))) < len(layout.names):
                raise DataError(
                    f"{self.where(file, *raw[:2])}: the file is truncated in its last row, which has "
                    f"{count} of {len(layout.names)} cells"
                )
