"""A lane's records from users' own iterators. They cannot seek, so a cursor replays the shard's start."""

import functools
import reprlib

from feedline.errors import PipelineError
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.generated import Generated
from feedline.pipeline.skipping import Origin
from feedline.pipeline.streams.dealing import deal_in_turn
from feedline.pipeline.streams.flow import Course, Flow, Row, Saved
from feedline.pipeline.streams.passes import Pass, Shard, Taken
from feedline.pipeline.transient import with_retries

_START: Saved = (0, 0, 0)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


class IteratorFlow(Flow):
    """Its cursor is a shard, how many of its records this lane has taken, and the digest up to the last."""

    def __init__(self, source: Generated, shuffled: bool, burst: int, course: Course, saved: Saved) -> None:
        """A lane takes `burst` records before the next lane has its turn."""
        self._source, self._course, self._burst = source, course, burst
        self._share = deal_in_turn(len(source.shards), shuffled, course)
        self._turn, self._taken, self._digest = saved or _START
        self._pass: Pass | None = None
        self._checked = not self._taken

    def next(self) -> Row | None:
        course, share = self._course, self._share
        while self._turn < len(share.shards):
            shard = Shard(self._source, course.seed, course.epoch, share.shards[self._turn])
            index = self._index(self._taken)
            try:
                taken = with_retries(functools.partial(self._take_next, shard))
            except PipelineError:
                raise
            except USER_FAILURES as error:
                place = f"at {_where(shard, self._pass.position if self._pass else index)}"
                raise stage_failure(error, self._source.name, where=place) from error
            if taken:
                self._taken, self._digest = self._taken + 1, taken.digest
                key, where = (
                    (course.seed, course.epoch, shard.number, index),
                    functools.partial(_where, shard, index),
                )
                number = index * len(self._source.shards) + shard.number
                return course.passed(
                    self._source.name, Row(taken.value, key, number, where, Origin("", course.epoch))
                )
            if self._pass and share.stride > 1:
                course.log.witnesses[f"{course.seed}/{course.epoch}/{shard.number}"] = self._pass.digest
            self._turn, self._taken, self._digest, self._pass = self._turn + 1, 0, 0, None
        return None

    def save(self) -> Saved:
        return [self._turn, self._taken, self._digest]

    def _index(self, taken: int) -> int:
        return self._share.first + taken * self._share.stride

    def _take_next(self, shard: Shard) -> Taken | None:
        if not self._checked:
            last = self._index(self._taken - 1)
            again = self._take(shard, last)
            if not again or again.digest != self._digest:
                what = f"the records up to {_where(shard, last)} are not the same"
                raise self._course.diverged(self._source.name, what)
        # After a failure, another pass takes over.
        self._checked = not self._taken
        taken = self._take(shard, self._index(self._taken))
        self._checked = True
        return taken

    def _take(self, shard: Shard, index: int) -> Taken | None:
        """None if the shard ends before `index`."""
        passes, shared, current = self._course.passes, self._share.stride > 1, self._pass
        if shared and (held := passes.release(shard, index)):
            self._pass = current or passes.latest(shard)  # which stays open for as long as a lane has it
            return held
        if shared:
            current = passes.find(shard, index)
        elif current is None or current.broken or current.position > index:
            current = Pass(shard)
        self._pass = current
        while (taken := current.advance()) and current.position <= index:
            if shared:
                passes.hold(shard, current.position - 1, taken, self._burst * self._course.lanes)
        return taken


def _where(shard: Shard, index: int) -> str:
    return f"record {index} of shard {_short.repr(shard.source.shards[shard.number])}"
