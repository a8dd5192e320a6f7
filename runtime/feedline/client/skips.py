"""A reader's count of bad records, kept as their steps are handed over."""

import logging
from collections import Counter

from feedline.pipeline.skipping import Origin, Skip, too_many_skips

log = logging.getLogger("feedline")


class SkipLedger:
    def __init__(self, max_errors: int | None) -> None:
        self._max_errors = max_errors
        self._counts = Counter[tuple[str, Origin] | int]()  # by stage and origin, and for all stages by epoch

    def new_epoch(self) -> None:
        self._counts.clear()

    def admit(self, skips: list[Skip]) -> None:
        """Count one step's skips. If they are too many, raise, and count none."""
        counts = Counter[tuple[str, Origin] | int]()
        for skip in skips:
            for key, limit in (
                ((skip.stage, skip.origin), skip.limit),
                (skip.origin.epoch, self._max_errors),
            ):
                counts[key] += 1
                if limit is not None and self._counts[key] + counts[key] > limit:
                    raise too_many_skips(skip, limit)
        self._counts.update(counts)
        for skip in skips:
            log.warning("Feedline skips %s, on which %s failed: %s", skip.record, skip.stage, skip.reason)
