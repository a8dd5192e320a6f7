"""Stacks the flows that a pipeline describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.generated import Generated
from feedline.pipeline.mixture import Mixture
from feedline.pipeline.shards import Shards
from feedline.pipeline.stages import Packing, RecordStage, Shuffling, Stage
from feedline.pipeline.streams.chain import Chain
from feedline.pipeline.streams.files import FileFlow
from feedline.pipeline.streams.flat_map import FlatMap
from feedline.pipeline.streams.flow import Opener
from feedline.pipeline.streams.iterators import IteratorFlow
from feedline.pipeline.streams.laps import Laps
from feedline.pipeline.streams.mix import Mix
from feedline.pipeline.streams.pack import Pack
from feedline.pipeline.streams.positions import PositionFlow
from feedline.pipeline.streams.window import Window

_LEAST_DEFAULT_WINDOW = 4096
_BATCHES_IN_DEFAULT_WINDOW = 8


@dataclass(frozen=True)
class Composer:
    lanes: int
    lane_rows: int

    def compose(self, pipeline: Pipeline, repeat: bool) -> Opener:
        """Opens any lane of the pipeline, up to `batch`."""
        stages = pipeline.record_stages
        # Laps go beneath `pack`, which then never pads.
        lap_end = next((at for at, stage in enumerate(stages) if isinstance(stage, Packing)), len(stages))
        opener, used = self._source(pipeline, repeat)
        opener = self._stack(opener, stages[used:lap_end])
        if repeat and not isinstance(pipeline.source, Mixture):
            opener = partial(Laps, opener)
        return self._stack(opener, stages[lap_end:])

    def _source(self, pipeline: Pipeline, repeat: bool) -> tuple[Opener, int]:
        """With the number of stages that it applies itself."""
        source, shuffled = pipeline.source, pipeline.order.shuffled
        window = self._window(pipeline.shuffling) if pipeline.shuffling else 0
        if isinstance(source, Shards):
            return partial(FileFlow, source, shuffled, window, pipeline.skip_limit), 0
        if isinstance(source, Generated):
            opener: Opener = partial(IteratorFlow, source, shuffled, 2 * (window + self.lane_rows))
            return (partial(Window, opener, window) if window else opener), 0
        if isinstance(source, Mixture) and not source.indexed:
            parts = {
                name: self._part(part, repeat, source.until == "all") for name, part in source.parts.items()
            }
            return partial(Mix, parts, source.schedule, None if repeat else source.until), 0
        rows = MAX_COUNT if repeat and isinstance(source, Mixture) else pipeline.order.rows
        return partial(PositionFlow, pipeline, rows), len(pipeline.leading_stages)

    def _part(self, part: Pipeline, repeat: bool, until_all: bool) -> Opener:
        if until_all and not repeat and isinstance(part.source, Mixture):
            # A mix that repeats has no epochs, and the outer one must see the first end.
            return partial(Laps, self.compose(part, repeat=False))
        return self.compose(part, repeat or until_all)

    def _stack(self, opener: Opener, stages: Sequence[RecordStage]) -> Opener:
        chain: list[Stage] = []
        for stage in stages:
            if isinstance(stage, Stage) and stage.kind != "flat_map":
                chain.append(stage)
                continue
            opener, chain = partial(Chain, opener, chain) if chain else opener, []
            if isinstance(stage, Packing):
                opener = partial(Pack, opener, stage)
            elif isinstance(stage, Shuffling):
                opener = partial(Window, opener, self._window(stage))
            else:
                opener = partial(FlatMap, opener, stage)
        return partial(Chain, opener, chain) if chain else opener

    def _window(self, shuffling: Shuffling) -> int:
        """One lane's share."""
        default = max(_LEAST_DEFAULT_WINDOW, _BATCHES_IN_DEFAULT_WINDOW * self.lane_rows * self.lanes)
        return -(-(shuffling.window or default) // self.lanes)
