"""What becomes of a bad record."""

from typing import Literal, NamedTuple, get_args

from feedline.errors import PipelineError
from feedline.pipeline.arguments import require_choice, whole_number

OnError = Literal["raise", "skip"]

MAX_ERRORS = 1000
"""How many records a stage may skip for one reader in one epoch, by default."""


class Origin(NamedTuple):
    """What a record's errors are counted under. In a mix, each source has epochs of its own."""

    part: str
    epoch: int


class Skip(NamedTuple):
    """A bad record that was passed over."""

    stage: str
    record: str
    reason: str
    origin: Origin
    limit: int
    """The stage's `max_errors`."""


def skip_limit(on_error: OnError, max_errors: int) -> int | None:
    """How many bad records may be skipped, or None if the first one stops the run."""
    require_choice("on_error", on_error, get_args(OnError))
    limit = whole_number("max_errors", max_errors)
    return limit if on_error == "skip" else None


def too_many_skips(skip: Skip, limit: int) -> PipelineError:
    return PipelineError(
        f"more than max_errors={limit} records of an epoch are bad; the last: {skip.record}: {skip.reason}",
        skip.stage,
    )
