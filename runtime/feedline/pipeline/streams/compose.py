"""Stacks the flows that a pipeline describes."""

from collections.abc import Sequence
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


def compose(pipeline: Pipeline, lanes: int, repeat: bool) -> Opener:
    """Opens any lane of the pipeline, up to `batch`."""
    stages = pipeline.record_stages
    # Laps go beneath `pack`, which then never pads.
    lap_end = next((index for index, stage in enumerate(stages) if isinstance(stage, Packing)), len(stages))
    opener, used = _source(pipeline, lanes, repeat)
    opener = _stack(opener, stages[used:lap_end], lanes)
    if repeat and not isinstance(pipeline.source, Mixture):
        opener = partial(Laps, opener)
    return _stack(opener, stages[lap_end:], lanes)


def _source(pipeline: Pipeline, lanes: int, repeat: bool) -> tuple[Opener, int]:
    """With the number of stages that it applies itself."""
    source, shuffled, window = pipeline.source, pipeline.order.shuffled, _lane_share(pipeline.window, lanes)
    if isinstance(source, Shards):
        return partial(FileFlow, source, shuffled, window, pipeline.skip_limit), 0
    if isinstance(source, Generated):
        opener: Opener = partial(IteratorFlow, source, shuffled)
        return (partial(Window, opener, window) if window else opener), 0
    if isinstance(source, Mixture) and not source.indexed:
        until_all = source.until == "all" and not repeat
        parts = {name: compose(part, lanes, repeat) for name, part in source.parts.items()}
        if until_all:
            parts = {name: partial(Laps, part) for name, part in parts.items()}
        return partial(Mix, parts, source.schedule, until_all), 0
    rows = MAX_COUNT if repeat and isinstance(source, Mixture) else pipeline.order.rows
    return partial(PositionFlow, pipeline, rows), len(pipeline.leading_stages)


def _stack(opener: Opener, stages: Sequence[RecordStage], lanes: int) -> Opener:
    chain: list[Stage] = []
    for stage in stages:
        if isinstance(stage, Stage) and stage.kind != "flat_map":
            chain.append(stage)
            continue
        opener, chain = partial(Chain, opener, chain) if chain else opener, []
        if isinstance(stage, Packing):
            opener = partial(Pack, opener, stage)
        elif isinstance(stage, Shuffling):
            opener = partial(Window, opener, _lane_share(stage.window, lanes))
        else:
            opener = partial(FlatMap, opener, stage)
    return partial(Chain, opener, chain) if chain else opener


def _lane_share(window: int, lanes: int) -> int:
    return -(-window // lanes)
