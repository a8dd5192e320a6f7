"""What a reader is told of a pipeline, above all its order fingerprint. Saved states hold these names."""

from typing import TYPE_CHECKING

from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.keys import ORDER_VERSION
from feedline.pipeline.mixture import Mixture
from feedline.pipeline.plan import Collation, Outline
from feedline.pipeline.sources import Source
from feedline.pipeline.stages import Batching, is_one_for_one

if TYPE_CHECKING:
    from feedline.pipeline.builder import Pipeline

Parts = dict[str, str | int | bool | None]

_UNBATCHED = Batching(0, "keep", None, None, lanes=1)


def outline_of(pipeline: "Pipeline") -> Outline:
    batching, order = pipeline.batching or _UNBATCHED, _fingerprint(pipeline)
    size, lanes = batching.size or None, 0 if pipeline.indexed else batching.lanes
    if lanes:
        order |= {"lanes": lanes, "batch size": size, "drops the tail": batching.tail == "drop"}
    return Outline(
        order=order,
        rows=0 if lanes else pipeline.order.rows,
        batch_size=size,
        tail=batching.tail,
        mask=batching.mask,
        lanes=lanes,
        collation=_collation(batching, bool(pipeline.batch_stages)),
        skips=pipeline.skips,
        phases=_phases(pipeline),
    )


def _fingerprint(pipeline: "Pipeline") -> Parts:
    source, shuffling = pipeline.source, pipeline.shuffling
    parts: Parts = {"version": ORDER_VERSION}
    if isinstance(source, Source):
        parts |= pipeline.order.fingerprint()
    elif not isinstance(source, Mixture):
        window = (shuffling.window or "default") if shuffling else None
        parts |= {"shuffle": pipeline.order.shuffled, "shuffle window": window}
    parts |= source.fingerprint()
    # Without the suffix that tells namesakes apart, which a new map could change.
    if counting := [
        each.name.partition("#")[0] for each in pipeline.record_stages if not is_one_for_one(each)
    ]:
        parts["stages that change the count"] = ", ".join(counting)
    return parts


def _phases(pipeline: "Pipeline") -> tuple[tuple[int, Fingerprint], ...]:
    """What each part of a mix's schedule adds to the fingerprint, from its first row on."""
    if not isinstance(mixture := pipeline.source, Mixture):
        return ()
    sources = {name: _as_source(part) for name, part in mixture.parts.items()}
    return tuple(
        (
            phase.start,
            {f"weights from row {phase.start}": str(phase)}
            | {f"{name}: {part}": value for name in phase.names for part, value in sources[name].items()},
        )
        for phase in mixture.schedule.phases
    )


def _as_source(pipeline: "Pipeline") -> Parts:
    whole = Outline(_fingerprint(pipeline), 0, None, "keep", None, phases=_phases(pipeline))
    return {part: value for part, value in whole.order_until(MAX_COUNT).items() if part != "version"}


def _collation(batching: Batching, has_later_stages: bool) -> Collation:
    if has_later_stages:
        return "custom"
    if batching.collate is None:
        return "default"
    return "list" if batching.collate.function is list else "custom"
