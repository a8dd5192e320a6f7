"""A reader's count of bad records, kept as their steps are handed over."""

import logging
from collections import Counter

from feedline.pipeline.skipping import Skip, too_many_skips

log = logging.getLogger("feedline")


class SkipLedger:
    def __init__(self, max_errors: int | None) -> None:
        self._max_errors = max_errors
        self._counts = Counter[tuple[int, str | None]]()  # by epoch and stage, and under None for all stages

    def new_epoch(self) -> None:
        self._counts.clear()

    def admit(self, skips: list[Skip], repeat: bool) -> None:
        """Count one step's skips. If they are too many, raise, and count none."""
        counts = Counter[tuple[int, str | None]]()
        for skip in skips:
            epoch = skip.epoch if repeat else 0
            for stage, limit in ((skip.stage, skip.limit), (None, self._max_errors)):
                counts[epoch, stage] += 1
                if limit is not None and self._counts[epoch, stage] + counts[epoch, stage] > limit:
                    raise too_many_skips(skip, limit)
        self._counts.update(counts)
        for skip in skips:
            log.warning("Feedline skips %s, on which %s failed: %s", skip.record, skip.stage, skip.reason)
