"""From a CSV file's cells to values, with one type for each column."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from feedline.errors import BadRecordError, ConfigError
from feedline.formats.survey import wrong_guess

TYPES = (int, float, bool, str)

Sight = tuple[Literal["missing", "code", "int", "float", "bool", "local number", "word"], str]
"""What a cell looks like, and the cell itself if a message may need it."""

_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"})
_MAX_STRAY_SHARE = 1 / 4
_BOOLEANS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)", re.IGNORECASE)
# Codes whose leading zeros, or whose digits beyond int64, would be lost in a number.
_CODE = re.compile(r"0[0-9]+|[-+]?[0-9]{19,}")
_LOCAL_NUMBER = re.compile(
    r"[-+]?([0-9]*[.,][0-9]+|[0-9]{1,3}([., '\u2019\xa0\u202f][0-9]{3})+([.,][0-9]+)?)"
)


def classify(cell: str, decimal: str) -> Sight:
    value = cell.strip()
    if value in _MISSING:
        return "missing", ""
    if _INTEGER.fullmatch(value):
        return "code" if _is_code(value) else "int", ""
    if _FLOAT.fullmatch(_with_point(value, decimal)):
        return "float", ""
    if value.lower() in _BOOLEANS:
        return "bool", ""
    return ("local number", value) if _LOCAL_NUMBER.fullmatch(value) else ("word", "")


def infer_type(name: str, seen: Counter[Sight], decimal: str, fill: object) -> type:
    counts: Counter[str] = Counter()
    for (look, _), count in seen.items():
        counts[look] += count
    values = counts.total() - counts["missing"]
    if not values:
        return type(fill) if type(fill) in TYPES else str
    if counts["code"]:
        return str
    if counts["local number"] and not (counts["word"] or counts["bool"]):
        example = next(value for _, value in seen if value)
        raise ConfigError(
            f"column {name!r} holds {example!r}, which is no plain number with decimal={decimal!r}. Pass "
            f"the other decimal mark, or types={{{name!r}: str}} to take thousands separators apart yourself"
        )
    # A stray word among numbers is a bad record, and no reason to turn them all into text.
    enough = (1 - _MAX_STRAY_SHARE) * values
    if counts["int"] + counts["float"] >= enough:
        return float if counts["float"] or type(fill) is float else int
    return bool if counts["bool"] >= enough else str


def converter(name: str, kind: type, decimal: str, fill: Any, is_learnt: bool) -> Callable[[str], Any]:
    if fill is not None:
        if type(fill) is not kind and (type(fill), kind) != (int, float):
            raise ConfigError(f"fill has {fill!r} for column {name!r}, whose type is {kind.__name__}")
        fill = kind(fill)
    if kind is str:
        return str if fill is None else lambda cell: cell or fill

    def convert(cell: str) -> Any:
        value = cell.strip()
        if value in _MISSING:
            return fill
        if kind is bool:
            if value.lower() in _BOOLEANS:
                return _BOOLEANS[value.lower()]
        elif is_learnt and _is_code(value):
            raise wrong_guess(f"column {name!r} holds {reprlib.repr(cell)}", name, kind.__name__, "str")
        elif kind is int and _INTEGER.fullmatch(value) and _fits_int64(value):
            return int(value)
        is_float = _FLOAT.fullmatch(value := _with_point(value, decimal))
        if is_float and kind is float:
            return float(value)
        if is_float and kind is int and is_learnt:
            raise wrong_guess(f"column {name!r} holds {reprlib.repr(cell)}", name, "int", "float")
        raise BadRecordError(
            f"column {name!r} holds {reprlib.repr(cell)}, but its type is {kind.__name__}. "
            f"To allow that, pass types={{{name!r}: {'float' if is_float else 'str'}}}"
        )

    return convert


def _is_code(value: str) -> bool:
    return bool(_CODE.fullmatch(value)) and (value[0] == "0" or not _fits_int64(value))


def _fits_int64(digits: str) -> bool:
    return len(digits) < 19 or (len(digits) < 64 and -(2**63) <= int(digits) < 2**63)


def _with_point(value: str, decimal: str) -> str:
    """Under a decimal comma a point separates thousands, so it must not pass for a decimal point."""
    return value if decimal == "." else value.replace(".", "_").replace(",", ".")
