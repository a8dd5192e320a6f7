"""Documents of tokens, laid end to end in rows of one length."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.keys import FOR_PACK
from feedline.pipeline.stages import Packing
from feedline.pipeline.streams.flow import Course, Downstream, Opener, Row, Saved

_TOKEN_FIELDS = ("tokens", "input_ids")

_START: Saved = (None, 0, 0, 0)


class Pack(Downstream):
    """Its cursor stands before the document at hand, with how many of its tokens are used."""

    def __init__(self, upstream: Opener, packing: Packing, course: Course, saved: Saved) -> None:
        self._before, self._made, used, expected = saved or _START
        self._draw_on(upstream(course, self._before))
        self._packing, self._course = packing, course
        self._document: Row | None = None
        self._tokens: NDArray[np.int32] = np.empty(0, np.int32)
        self._used = self._digest = 0
        if used and not (self._open_next() and self._digest == expected):
            raise course.diverged(packing.name, "a document has other tokens")
        self._used = used

    def next(self) -> Row | None:
        course, length = self._course, self._packing.length
        tokens, segment_ids, positions = (np.empty(length, np.int32) for _ in range(3))
        documents: list[Row] = []
        filled = 0
        while filled < length and (self._used < len(self._tokens) or self._open_next()):
            assert self._document is not None
            documents.append(self._document)
            count = min(length - filled, len(self._tokens) - self._used)
            part = slice(filled, filled + count)
            tokens[part] = self._tokens[self._used : self._used + count]
            segment_ids[part], positions[part] = len(documents), _counting(length)[:count]
            filled, self._used = filled + count, self._used + count
        if not documents:
            return None
        if filled < length:
            tokens[filled:], segment_ids[filled:], positions[filled:] = self._packing.pad_id, 0, 0
        key = (course.seed, course.epoch, course.lane, self._made, FOR_PACK)
        self._made += 1
        value = {"tokens": tokens, "segment_ids": segment_ids, "positions": positions}
        first = documents[0]
        return course.passed(self._packing.name, Row(value, key, first.number, first.where, first.origin))

    def save(self) -> Saved:
        if self._used < len(self._tokens):
            return [self._before, self._made, self._used, self._digest]
        return [self.upstream.save(), self._made, 0, 0]

    def surely_has_more(self) -> bool:
        return self._used < len(self._tokens)

    def _open_next(self) -> bool:
        """Find the next document that has tokens."""
        search = self._search(self._packing.name)
        while True:
            next(search)
            self._before = self.upstream.save()
            self._document = document = self.upstream.next()
            if document is None:
                return False
            try:
                self._tokens, self._used = _tokens_of(document.value), 0
            except USER_FAILURES as error:
                raise stage_failure(error, self._packing.name, where=f"at {document.where()}") from error
            if len(self._tokens):
                self._digest = zlib.crc32(self._tokens.data)
                return True


@functools.lru_cache(maxsize=8)
def _counting(length: int) -> NDArray[np.int32]:
    return np.arange(length, dtype=np.int32)


def _tokens_of(record: Any) -> NDArray[np.int32]:
    if isinstance(record, Mapping):
        field = next((name for name in _TOKEN_FIELDS if name in record), None)
        if field is None:
            raise TypeError(f'pack needs a field "tokens" or "input_ids", and this record has {list(record)}')
        record = record[field]
    tokens = np.asarray(record)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"pack needs a flat sequence of integers, not a {type(record).__name__} of {tokens.dtype} "
            f"with shape {tokens.shape}"
        )
    narrow = tokens.astype("<i4")
    if tokens.dtype != narrow.dtype and (narrow != tokens).any():
        raise ValueError("a token does not fit int32")
    return narrow
