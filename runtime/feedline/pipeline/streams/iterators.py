"""A lane's records from users' own iterators. They cannot seek, so a cursor replays the shard's start."""

import functools
import reprlib

from feedline.errors import PipelineError
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.generated import Generated
from feedline.pipeline.streams.dealing import deal_in_turn
from feedline.pipeline.streams.flow import Course, Flow, Row, Saved
from feedline.pipeline.streams.passes import Pass, Taken
from feedline.pipeline.transient import with_retries

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200

_START: Saved = (0, 0, 0)


class IteratorFlow(Flow):
    """Its cursor is a shard, how many of its records this lane has taken, and the digest up to the last."""

    def __init__(self, source: Generated, shuffled: bool, course: Course, saved: Saved) -> None:
        self._source, self._course = source, course
        self._share = deal_in_turn(len(source.shards), shuffled, course)
        self._turn, self._taken, self._digest = saved or _START
        self._pass: Pass | None = None

    def next(self) -> Row | None:
        course, share = self._course, self._share
        while self._turn < len(share.shards):
            shard, index = share.shards[self._turn], self._index(self._taken)
            where = functools.partial(_where, self._source, shard, index)
            try:
                taken = with_retries(functools.partial(self._take, shard, index))
            except PipelineError:
                raise
            except USER_FAILURES as error:
                reached = self._pass.position if self._pass else index
                place = f"at {_where(self._source, shard, reached)}"
                raise stage_failure(error, self._source.name, where=place) from error
            if taken:
                self._taken, self._digest = self._taken + 1, taken.digest
                key, number = (
                    (course.seed, course.epoch, shard, index),
                    index * len(self._source.shards) + shard,
                )
                return course.passed(self._source.name, Row(taken.value, key, number, where))
            if self._pass and share.stride > 1:
                course.log.witnesses[f"{course.seed}/{course.epoch}/{shard}"] = self._pass.digest
            self._turn, self._taken, self._digest, self._pass = self._turn + 1, 0, 0, None
        return None

    def save(self) -> Saved:
        return [self._turn, self._taken, self._digest]

    def _index(self, taken: int) -> int:
        return self._share.first + taken * self._share.stride

    def _take(self, shard: int, index: int) -> Taken | None:
        if not (self._pass and self._pass.can_give(index)):
            course, last = self._course, self._index(self._taken - 1) if self._taken else None
            self._pass = course.passes.find(
                self._source,
                (course.seed, course.epoch, shard),
                index if last is None else last,
                shared=self._share.stride > 1,
            )
            if last is not None:
                again = self._pass.take(last)
                if not again or again.digest != self._digest:
                    what = f"the records up to {_where(self._source, shard, last)} are not the same"
                    raise course.diverged(self._source.name, what)
                return self._take(shard, index)
        return self._pass.take(index)


def _where(source: Generated, shard: int, index: int) -> str:
    return f"record {index} of shard {_short.repr(source.shards[shard])}"
