"""JSON Lines."""

import copy
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from feedline.errors import BadRecordError, ConfigError, DataError
from feedline.formats.columns import checked_fill, checked_names
from feedline.formats.compression import SUFFIX
from feedline.formats.files import File
from feedline.formats.framing import Raw
from feedline.formats.json_types import TYPES, conform, observed_type, usual_type
from feedline.formats.json_values import parse_json
from feedline.formats.limits import MAX_RECORD_BYTES
from feedline.formats.listing import Found, Paths, StorageOptions, find
from feedline.formats.splitting import split
from feedline.formats.survey import survey
from feedline.formats.text import TextFormat, checked_types, decode, is_ended
from feedline.pipeline.builder import Pipeline, from_shards
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit

_NAMES = re.compile(rf"\.(jsonl|ndjson|json)({SUFFIX})?$", re.IGNORECASE)
_DOCUMENT = re.compile(rf"\.json({SUFFIX})?$", re.IGNORECASE)
# With more names than this, the keys are data, as in a count of words.
_MAX_COLUMNS = 256


def read_jsonl(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, type] | None = None,
    fill: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    count_records: bool = False,
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """A stream with a record for each line of JSON.

    Each field has one type, which `types` gives or the records show; `object` allows any. A field that is
    null or left out is `None`, unless `fill` has a value for it. `columns` chooses the fields to keep.
    """
    limit, types, fill = skip_limit(on_error, max_errors), checked_types(types, TYPES), checked_fill(fill)
    format = JsonLines(encoding, max_record_bytes)
    files = [file for found in find(paths, _NAMES, storage_options) for file in _without_doubt(found)]
    format.learn_fields(files, checked_names("columns", columns), types, fill)
    return from_shards(split(format, files, count_records), limit)


def _without_doubt(found: Found) -> list[File]:
    documents = [file for file in found.files if _DOCUMENT.search(file.name)]
    if found.folder and 0 < len(documents) < len(found.files):
        raise ConfigError(
            f"{documents[0].name} may describe the JSON Lines beside it, or be more of them. "
            f"Choose with a glob, such as {found.folder}**/*.jsonl"
        )
    return found.files


class JsonLines(TextFormat):
    name = "read_jsonl"
    finds_records = True

    def __init__(self, encoding: str, max_record_bytes: int) -> None:
        super().__init__(encoding, max_record_bytes)
        self._record_type: Any = dict
        self._types: dict[str, Any] = {}
        self._given: Mapping[str, Any] = {}
        self._fill: dict[str, Any] = {}
        self._columns: list[str] = []  # the fields that every record is given
        self._keeps_others = True

    def records(self, file: File, offset: int = 0, line: int = 1) -> Iterator[Raw]:
        for raw in self.lines(file, offset, line):
            if raw[2] and not raw[2].isspace():
                if not is_ended(raw[2]):
                    self._require_complete(file, raw)
                yield raw

    def first_at(self, file: File, offset: int) -> int:
        starts = (start for start, _, _ in self.lines(file, offset - 1, 0) if start >= offset)
        return next(starts, file.size)

    def parse(self, file: File, raw: Raw) -> Any:
        text = decode(raw[2])
        try:
            record = parse_json(text)
        except BadRecordError as error:
            if text.strip() in ("[", "{"):
                raise DataError(f"{file.name} is not JSON Lines: a value is spread over lines") from error
            raise
        if type(record) is not self._record_type:
            if (type(record), self._record_type) != (int, float):
                raise BadRecordError(
                    f"the line holds {type(record).__name__}, and the others {self._record_type.__name__}"
                )
            return conform("", record, float, is_learnt=False)
        return self._row(record) if type(record) is dict else record

    def learn_fields(
        self, files: list[File], columns: list[str] | None, types: dict[str, Any], fill: dict[str, Any]
    ) -> None:
        lines: Counter[type] = Counter()
        seen: defaultdict[str, Counter[Any]] = defaultdict(Counter)
        for (kind, names, kinds), count in survey(self, files, _observe).items():
            lines[kind] += count
            for name, each in zip(names, kinds, strict=True):
                seen[name][each] += count
        if lines and not seen:
            self._record_type = usual_type(lines) if lines.keys() != {type(None)} else dict
        if self._record_type is list:
            self._require_no_array(files)
        for name in (*(columns or ()), *fill):
            if seen and name not in seen and name not in types:
                raise ConfigError(
                    f"no record in a sample has a field {name!r}; they have {list(seen)[:_MAX_COLUMNS]}. "
                    "If it is that rare, give its type in types"
                )
        for name, value in fill.items():
            seen[name][observed_type(value)] += 1
        self._types = {**{name: usual_type(counts) for name, counts in seen.items()}, **types}
        self._given, self._keeps_others = types, columns is None
        self._columns = columns or list(self._types if len(seen) <= _MAX_COLUMNS else {**types, **fill})
        try:
            self._fill = {
                name: conform(name, value, self._types[name], is_learnt=False)
                for name, value in fill.items()
                if value is not None
            }
        except BadRecordError as error:
            raise ConfigError(f"in fill, {error}") from None

    def _row(self, record: dict[str, Any]) -> dict[str, Any]:
        row = {name: record.get(name) for name in self._columns}
        if self._keeps_others:
            row.update(record)
        for name, value in row.items():
            if value is None:
                row[name] = copy.deepcopy(self._fill[name]) if name in self._fill else None
            elif type(value) is not (expected := self._types.get(name, object)):
                row[name] = conform(name, value, expected, is_learnt=name not in self._given)
        return row

    def _require_no_array(self, files: list[File]) -> None:
        file = next(file for file in files if file.size)
        lines = list(itertools.islice(self.stretch(file, 0), 2))
        if len(lines) == 1 and (len(files) == 1 or _DOCUMENT.search(file.name)):
            with suppress(BadRecordError):
                if dict in map(type, self.parse(file, lines[0])):
                    raise ConfigError(
                        f"{file.name} is one JSON array, not JSON Lines; write an object to a line"
                    )

    def _require_complete(self, file: File, raw: Raw) -> None:
        try:
            parse_json(raw[2].decode(errors="replace").removeprefix("\ufeff"))
        except BadRecordError as error:
            where = self.where(file, *raw[:2])
            raise DataError(f"{where}: the file is truncated in its last line, which is {error}") from None


def _observe(file: File, raw: Raw) -> list[tuple[type, tuple[str, ...], tuple[Any, ...]]]:
    record = parse_json(decode(raw[2]))
    fields = record if type(record) is dict else {}
    return [(type(record), tuple(fields), tuple(map(observed_type, fields.values())))]
