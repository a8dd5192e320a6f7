"""The cost model: what each stage takes, from a sample of the runs."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from feedline.pipeline.arguments import whole_number


@dataclass(frozen=True)
class Sampling:
    """Measure every `every`-th run, once `after` runs have warmed the caches up. `every=0` measures none."""

    every: int = 10
    after: int = 1

    def __post_init__(self) -> None:
        whole_number("every", self.every)
        whole_number("after", self.after)

    def measures(self, count: int) -> bool:
        return self.every > 0 and count >= self.after and (count - self.after + 1) % self.every == 0


@dataclass(slots=True)
class StageCost:
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    bytes: int = 0
    device_seconds: float = 0.0


@dataclass
class Costs:
    """Totals over the measured steps."""

    steps: float = 0
    stages: dict[str, StageCost] = field(default_factory=dict)
    # Wall time that went into waiting for a core. It says nothing about a stage's I/O.
    queued_seconds: float = 0.0

    def add(self, other: "Costs", sign: int = 1) -> None:
        self.steps += sign * other.steps
        self.queued_seconds += sign * other.queued_seconds
        for name, theirs in other.stages.items():
            ours = self.stages.setdefault(name, StageCost())
            ours.wall_seconds += sign * theirs.wall_seconds
            ours.cpu_seconds += sign * theirs.cpu_seconds
            ours.device_seconds += sign * theirs.device_seconds
            ours.bytes += sign * theirs.bytes

    def copy(self) -> "Costs":
        return replace(self, stages={name: replace(cost) for name, cost in self.stages.items()})

    @property
    def seconds_per_step(self) -> float:
        return sum(cost.wall_seconds for cost in self.stages.values()) / self.steps

    def costliest(self) -> str:
        return max(self.stages, key=lambda name: self.stages[name].wall_seconds)

    def mostly_waits(self, stage: str) -> bool:
        """Whether the stage's wall time is far above its CPU time, as with slow storage."""
        cost, cpu = self.stages[stage], sum(each.cpu_seconds for each in self.stages.values())
        queued = self.queued_seconds * cost.cpu_seconds / cpu if cpu > 0 else 0.0
        return cost.wall_seconds > 2 * (cost.cpu_seconds + cost.device_seconds + queued)

    def table(self) -> list[Mapping[str, str | float]]:
        """A row for each stage, in the pipeline's order, as plain JSON."""
        total = sum(cost.wall_seconds for cost in self.stages.values())
        if self.steps <= 0 or total <= 0:
            return []
        return [
            {
                "name": name,
                "share": cost.wall_seconds / total,
                "wall_seconds_per_step": cost.wall_seconds / self.steps,
                "cpu_seconds_per_step": cost.cpu_seconds / self.steps,
                "device_seconds_per_step": cost.device_seconds / self.steps,
                "bytes_per_step": cost.bytes / self.steps,
            }
            for name, cost in self.stages.items()
        ]


class CostModel:
    """Safe to share between threads."""

    def __init__(self, sampling: Sampling | None = None) -> None:
        self.sampling = sampling or Sampling()
        self._lock = threading.Lock()
        self._costs = Costs()

    def add(self, costs: Costs) -> None:
        with self._lock:
            self._costs.add(costs)

    def totals(self) -> Costs:
        with self._lock:
            return self._costs.copy()
