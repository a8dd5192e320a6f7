"""One type for each field of JSON Lines. JSON itself does not tell 1 from 1.0."""

import reprlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from feedline.errors import BadRecordError
from feedline.formats.survey import wrong_guess
from feedline.formats.text import spell

INTS, FLOATS = list[int], list[float]
TYPES = (int, float, bool, str, list, INTS, FLOATS, dict, object)

_WIDER: Mapping[Any, Any] = {int: float, INTS: FLOATS}
_LISTS = (list, INTS, FLOATS)


def type_of(value: Any) -> Any:
    """Lists of numbers, however nested, have types of their own since they become arrays. `[]` is INTS."""
    if type(value) is not list:
        return type(value)
    kinds = set(map(type, value))
    if kinds == {list}:
        inner = set(map(type_of, value))
        return list if list in inner else FLOATS if FLOATS in inner else INTS
    return INTS if kinds <= {int} else FLOATS if kinds <= {int, float} else list


def observed_type(value: Any) -> Any:
    """An empty list is no sign that the others hold numbers."""
    return "empty list" if value == [] else type_of(value)


def usual_type(counts: Counter[Any]) -> Any:
    """That of most values, made wide enough for its kin. `counts` is of `observed_type`."""
    families: Counter[Any] = Counter()
    for kind, count in counts.items():
        if kind is not type(None):
            families[list if kind in (*_LISTS, "empty list") else _WIDER.get(kind, kind)] += count
    family = families.most_common(1)[0][0] if families else object
    kin = {list: (list, FLOATS, INTS), float: (float, int)}.get(family, ())
    return next((kind for kind in kin if kind in counts), family)


def conform(name: str, value: Any, expected: Any, is_learnt: bool) -> Any:
    """`value` as `expected`, or an error."""
    if expected is object or (expected is list and type(value) is list):
        return value
    found = type_of(value)
    if found == expected != FLOATS:
        return value
    if expected in (found, _WIDER.get(found)):
        with suppress(OverflowError):
            return _floats(value)
    finding = f"field {name!r} is {reprlib.repr(value)}"
    if _WIDER.get(expected) == found:
        if is_learnt:
            raise wrong_guess(finding, name, spell(expected), spell(found))
        needed = spell(found)
    else:
        needed = "list" if found in _LISTS and expected in _LISTS else "object"
    raise BadRecordError(
        f"{finding}, but its type is {spell(expected)}. To allow that, pass types={{{name!r}: {needed}}}"
    )


def _floats(value: Any) -> Any:
    return list(map(_floats, value)) if type(value) is list else float(value)
