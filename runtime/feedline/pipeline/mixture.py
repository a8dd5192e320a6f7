"""Several pipelines as one source."""

import bisect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from feedline.errors import ConfigError
from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.schedule import Schedule

if TYPE_CHECKING:
    from feedline.pipeline.builder import Pipeline

Until = Literal["first", "all"]


class Mixture:
    name = "mix"

    def __init__(self, parts: Mapping[str, "Pipeline"], schedule: Schedule, until: Until) -> None:
        self.parts = dict(parts)
        self.schedule = schedule
        self.until = until
        self.pure = all(part.pure for part in parts.values())
        self.indexed = all(part.indexed for part in parts.values())
        for name in sorted(schedule.sources_from(0)):
            if parts[name].indexed and not parts[name].order.rows:
                raise ConfigError(f"the mix's source {name!r} has a weight, but no records")

    def rows(self) -> int:
        """The length of an indexed mix's epoch."""
        return bisect.bisect_left(range(MAX_COUNT), True, key=self._ends_after)

    def fingerprint(self) -> Fingerprint:
        return {"mix until": self.until}

    def _ends_after(self, rows: int) -> bool:
        if self.until == "first":
            counts = self.schedule.counts(rows + 1)
            return any(count > self.parts[name].order.rows for name, count in counts.items())
        counts = self.schedule.counts(rows)
        return all(counts[name] >= self.parts[name].order.rows for name in self.schedule.sources_from(rows))
