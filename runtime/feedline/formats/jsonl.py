"""JSON Lines."""

import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from feedline.errors import BadRecordError, ConfigError, DataError
from feedline.formats.compression import SUFFIX
from feedline.formats.files import File
from feedline.formats.framing import Raw
from feedline.formats.json_values import parse_json
from feedline.formats.limits import MAX_RECORD_BYTES
from feedline.formats.listing import Paths, StorageOptions, list_files
from feedline.formats.splitting import split
from feedline.formats.text import TextFormat, checked_types, decode, is_ended
from feedline.pipeline.builder import Pipeline, from_shards
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit

_NAMES = re.compile(rf"\.(jsonl|ndjson|json)({SUFFIX})?$", re.IGNORECASE)
_TYPES = (int, float, bool, str, list, dict, object)


def read_jsonl(
    paths: Paths,
    *,
    types: Mapping[str, type] | None = None,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """A stream with a record for each line of JSON.

    A field keeps the type that it has in the first records. `types` overrides that, and `object` allows any.
    """
    limit, types = skip_limit(on_error, max_errors), checked_types(types, _TYPES)
    format = JsonLines(encoding, max_record_bytes)
    files = list_files(paths, _NAMES, storage_options)
    format.learn_types(files, types)
    return from_shards(split(format, files), limit)


class JsonLines(TextFormat):
    name = "read_jsonl"
    finds_records = True
    _record_type: type = dict
    _types: Mapping[str, type] = {}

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
            raise BadRecordError(
                f"the line holds {type(record).__name__}, and the others {self._record_type.__name__}"
            )
        if type(record) is dict:
            for name, value in record.items():
                expected = self._types.get(name, object)
                if type(value) is not expected and expected is not object and value is not None:
                    record[name] = _convert(name, value, expected)
        return record

    def learn_types(self, files: list[File], given: Mapping[str, type]) -> None:
        records = []
        for _, raw in self.sample(files):
            with suppress(BadRecordError):
                records.append(parse_json(decode(raw[2])))
        if len(records) == 1 and type(records[0]) is list and dict in map(type, records[0]):
            raise ConfigError(f"{files[0].name} is one JSON array, not JSON Lines; write an object to a line")
        seen: defaultdict[str, Counter[type]] = defaultdict(Counter)
        for record in records:
            for name, value in record.items() if type(record) is dict else ():
                if value is not None:
                    seen[name][type(value)] += 1
        self._types = {**{name: _usual(counts) for name, counts in seen.items()}, **given}
        if records and not seen:
            self._record_type = _usual(Counter(map(type, records)))

    def _require_complete(self, file: File, raw: Raw) -> None:
        try:
            parse_json(raw[2].decode(errors="replace").removeprefix("\ufeff"))
        except BadRecordError as error:
            where = self.where(file, *raw[:2])
            raise DataError(f"{where}: the file is truncated in its last line, which is {error}") from None


def _usual(counts: Counter[type]) -> type:
    usual = counts.most_common(1)[0][0]
    return float if usual is int and float in counts else usual


def _convert(name: str, value: Any, expected: type) -> Any:
    kinds = {type(value), expected}
    if kinds == {int, float} and expected is float:
        with suppress(OverflowError):
            return float(value)
    advice = "float" if kinds == {int, float} else "object"
    raise BadRecordError(
        f"field {name!r} is {reprlib.repr(value)}, but its type is {expected.__name__}. "
        f"To allow that, pass types={{{name!r}: {advice}}}"
    )
