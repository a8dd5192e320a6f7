"""From a CSV file's cells to values, with one type for each column."""

import re
import reprlib
from collections.abc import Callable
from typing import Any

from feedline.errors import BadRecordError, ConfigError

TYPES = (int, float, bool, str)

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


def infer_type(name: str, cells: list[str], decimal: str) -> type:
    values = [value for cell in cells if (value := cell.strip()) not in _MISSING]
    if not values or any(_is_code(value) for value in values):
        return str
    if all(value.lower() in _BOOLEANS for value in values):
        return bool
    others = [value for value in values if not _FLOAT.fullmatch(_with_point(value, decimal))]
    if others and all(map(_LOCAL_NUMBER.fullmatch, others)):
        raise ConfigError(
            f"column {name!r} holds {others[0]!r}, which is no plain number with decimal={decimal!r}. Pass "
            f"the other decimal mark, or types={{{name!r}: str}} to take thousands separators apart yourself"
        )
    # A stray word among numbers is a bad record, and no reason to turn them all into text.
    if len(others) > _MAX_STRAY_SHARE * len(values):
        return str
    return int if sum(map(bool, map(_INTEGER.fullmatch, values))) + len(others) == len(values) else float


def converter(name: str, kind: type, decimal: str) -> Callable[[str], Any]:
    if kind is str:
        return str

    def convert(cell: str) -> Any:
        value = cell.strip()
        if value in _MISSING:
            return None
        if kind is int and _INTEGER.fullmatch(value) and _fits_int64(value):
            return int(value)
        if kind is bool and value.lower() in _BOOLEANS:
            return _BOOLEANS[value.lower()]
        is_float = _FLOAT.fullmatch(value := _with_point(value, decimal))
        if kind is float and is_float:
            return float(value)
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
