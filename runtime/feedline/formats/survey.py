"""Looks at a table's records before any is read, so that every worker learns the same types."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from feedline.errors import BadRecordError, DataError
from feedline.formats.files import File, map_files
from feedline.formats.framing import SAMPLED_FILES, Format, Raw
from feedline.formats.identity import spread

K = TypeVar("K", bound=Hashable)

WHOLE_BYTES = 8 << 20
"""Of a dataset with at most this much content, every record is looked at."""


def survey(format: Format, files: Sequence[File], observe: Callable[[File, Raw], Iterable[K]]) -> Counter[K]:
    """How often `observe` says each thing. Bad records and damage are left to the lane that comes to them."""
    files, is_whole = [file for file in files if file.size], False
    with suppress(DataError):
        is_whole = format.fit(files, WHOLE_BYTES)
    chosen = files if is_whole else spread(files, SAMPLED_FILES)

    def records(file: File) -> Iterator[Raw]:
        if is_whole:
            yield from format.records(file)
            return
        stretches = SAMPLED_FILES // len(chosen) if format.finds_records and format.is_plain(file) else 1
        for index in range(stretches):
            yield from format.stretch(file, file.size * index // stretches)

    def observations(file: File) -> Iterator[K]:
        with suppress(DataError):
            for raw in records(file):
                with suppress(BadRecordError):
                    yield from observe(file, raw)

    total: Counter[K] = Counter()
    for counts in map_files(lambda file: Counter(observations(file)), chosen):
        total.update(counts)
    return total


def wrong_guess(finding: str, name: str, learnt: str, needed: str) -> DataError:
    """For a sound value that the survey did not foresee. To skip such records would bias the data."""
    return DataError(
        f"{finding}, but a sample of the records made its type {learnt}. Pass types={{{name!r}: {needed}}}"
    )
