"""The pipeline that users describe. Building one reads no record."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from feedline.devices.lookup import find_device, local_name
from feedline.errors import ConfigError
from feedline.pipeline.arguments import nearest, require_choice, whole_number
from feedline.pipeline.generated import Generated
from feedline.pipeline.mixture import Mixture
from feedline.pipeline.observer import COLLATE
from feedline.pipeline.order import Order, Sampler
from feedline.pipeline.outlining import outline_of
from feedline.pipeline.plan import MAX_LANES, Outline, Tail
from feedline.pipeline.shards import Shards
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit
from feedline.pipeline.sources import Source
from feedline.pipeline.stages import Batching, Move, Packing, RecordStage, Shuffling, Stage, is_one_for_one

MOST_DEFAULT_LANES = 64


def from_source(source: Source, skip_limit: int | None = None) -> "Pipeline":
    return Pipeline(source, Order(source.size), skip_limit)


def from_shards(shards: Shards | Generated, skip_limit: int | None = None) -> "Pipeline":
    return Pipeline(shards, Order(0), skip_limit)


def from_mixture(mixture: Mixture) -> "Pipeline":
    return Pipeline(mixture, Order(mixture.rows() if mixture.indexed else 0))


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """An immutable recipe for batches. Start one with a source; each method returns a new pipeline."""

    source: Source | Shards | Generated | Mixture
    order: Order
    skip_limit: int | None = None  # the source's
    shuffling: Shuffling | None = None  # over a stream's source
    record_stages: tuple[RecordStage, ...] = ()
    batching: Batching | None = None
    batch_stages: tuple[Stage, ...] = ()

    # --- Building

    def shuffle(self, window: int | None = None) -> "Pipeline":
        """Visit the records in a new order each epoch, chosen by the loader's seed.

        An indexed source is shuffled whole. A stream gets a new order of shards, and its lanes shuffle
        `window` records between them at a time, as they do with the rows of `flat_map` or `pack`.
        """
        self._require_unbatched("shuffle")
        shuffling = Shuffling(
            None if window is None else whole_number("shuffle's window", window, 1, 1 << 32)
        )
        stages, source = list(self.record_stages), self.source
        # It commutes with map and filter, so it goes before them, where there is less to hold and replay.
        last = max((index for index, stage in enumerate(stages) if _makes_rows(stage)), default=None)
        if last is not None and not (isinstance(stages[last], Shuffling) and window is None):
            stages[last + (not isinstance(stages[last], Shuffling)) : last + 1] = [shuffling]
        shuffled = replace(self, record_stages=tuple(stages))
        if isinstance(source, Mixture):
            # Its own order is what keeps the weights.
            parts = {name: part.shuffle(window) for name, part in source.parts.items()}
            return replace(shuffled, source=Mixture(parts, source.schedule, source.until))
        if last is None and not isinstance(source, Source) and not (self.shuffling and window is None):
            shuffled = replace(shuffled, shuffling=shuffling)
        return replace(shuffled, order=replace(self.order, shuffled=True))

    def sample(self, weights: ArrayLike, count: int) -> "Pipeline":
        """Make an epoch `count` draws with replacement. `weights[i]` belongs to the source's record `i`."""
        self._require_unbatched("sample")
        if not (self.indexed and isinstance(self.source, Source)):
            raise ConfigError("sample needs an indexed source, before any mix, filter, flat_map or pack")
        if self.order.sampler:
            raise ConfigError("a pipeline can sample only once")
        sampler = Sampler(weights, whole_number("sample's count", count), self.order.records)
        return replace(self, order=replace(self.order, sampler=sampler))

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        on_error: OnError = "raise",
        max_errors: int = MAX_ERRORS,
        pure: bool = False,
    ) -> "Pipeline":
        """Apply `fn` to each record, or after `batch` to each rank's or lane's part of a batch.

        With `on_error="skip"`, a record for which `fn` raises is passed over, up to `max_errors` times for
        each reader and epoch.
        """
        limit = skip_limit(on_error, max_errors)
        if limit is not None:
            self._require_unbatched('map with on_error="skip"')
        return self._then(Stage("map", fn, pure, skip_limit=limit))

    def filter(self, fn: Callable[[Any], Any], *, pure: bool = False) -> "Pipeline":
        """Keep the records for which `fn` is true. The pipeline becomes a stream."""
        self._require_unbatched("filter")
        return self._then(Stage("filter", fn, pure))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]], *, pure: bool = False) -> "Pipeline":
        """Replace each record by the rows that `fn` returns or yields. The pipeline becomes a stream."""
        self._require_unbatched("flat_map")
        return self._then(Stage("flat_map", fn, pure))

    def pack(self, length: int, *, pad_id: int = 0) -> "Pipeline":
        """Lay documents end to end in rows of `tokens`, `segment_ids` and `positions`, each `length` long.

        A document is a sequence of integers, or a dict with one under `tokens` or `input_ids`. Segments
        count from 1 in each row, with 0 for padding, and positions from 0 in each segment.
        """
        self._require_unbatched("pack")
        packing = Packing(
            whole_number("pack's length", length, 1, 1 << 28),
            whole_number("pad_id", pad_id, -(2**31), 2**31 - 1),
        )
        return replace(self, record_stages=(*self.record_stages, packing))

    def random_map(self, fn: Callable[[Any, np.random.Generator], Any], *, pure: bool = False) -> "Pipeline":
        """Like `map`, with a second argument: a generator keyed to the seed, epoch, stage and record."""
        index = sum(stage.random_index is not None for stage in self.stages)
        return self._then(Stage("random_map", fn, pure, index))

    def to(self, device: str) -> "Pipeline":
        """Move the batch to `"cuda"`, where later stages get CuPy arrays, or back to `"cpu"`.

        A bare `"cuda"` spreads a worker's processes over its GPUs. What is not numbers stays on the host.
        """
        if not isinstance(device, str):
            raise ConfigError(f'to takes a name such as "cuda"; give {device!r} to the Loader, as its device')
        if not self.batching:
            raise ConfigError("to must come after batch: a GPU is wasted on one record at a time")
        return self._then(Stage("to", Move(local_name(device)), pure=True))

    def batch(
        self,
        size: int,
        *,
        tail: Tail = "keep",
        mask: str | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        lanes: int | None = None,
    ) -> "Pipeline":
        """Group records into global batches of `size`, which the ranks share equally.

        `tail` says what becomes of a short last batch: `keep` delivers it, `drop` leaves it out, and `pad`
        fills it with real rows marked invalid. `mask` names a field of the batch that gets those marks.
        `collate` turns a rank's list of records into its batch, in place of stacking.
        A stream is read in `lanes`, each of which gives and collates an equal block of every batch.
        """
        if self.batching:
            raise ConfigError("a pipeline can batch only once")
        require_choice("tail", tail, get_args(Tail))
        if mask is not None and not (isinstance(mask, str) and mask):
            raise ConfigError(f"mask must be the name of a field, not {mask!r}")
        if mask and collate is list:
            raise ConfigError("mask needs a dict and collate=list gives a list; read loader.steps() instead")
        collator = None if collate is None else Stage("collate", collate, pure=collate is list)
        size = whole_number("the batch size", size, 1)
        return replace(self, batching=Batching(size, tail, mask, collator, _choose_lanes(size, lanes)))

    # --- What it is

    @property
    def indexed(self) -> bool:
        """Whether any row can be computed from its position alone. Otherwise it is a stream."""
        source = self.source
        has_index = source.indexed if isinstance(source, Mixture) else isinstance(source, Source)
        return has_index and all(map(is_one_for_one, self.record_stages))

    @property
    def leading_stages(self) -> list[Stage]:
        """Those that come before any that changes the number of rows."""
        leading = itertools.takewhile(is_one_for_one, self.record_stages)
        return [stage for stage in leading if isinstance(stage, Stage)]

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every function of the user's, in the order that they run. A mix's sources have their own."""
        collate = (self.batching.collate,) if self.batching and self.batching.collate else ()
        return (
            *(each for each in self.record_stages if isinstance(each, Stage)),
            *collate,
            *self.batch_stages,
        )

    @property
    def stage_names(self) -> list[str]:
        """The source, the stages and collate, as errors, costs and traces name them."""
        names = [name for part in self._parts for name in part.stage_names] + [self.source.name]
        names += [stage.name for stage in self.record_stages if not isinstance(stage, Shuffling)]
        if self.batching:
            names.append(self.batching.collate.name if self.batching.collate else COLLATE)
        return list(dict.fromkeys(names + [stage.name for stage in self.batch_stages]))

    @property
    def definitions(self) -> Iterator[Any]:
        """The classes and functions that the user wrote."""
        for part in self._parts:
            yield from part.definitions
        if isinstance(self.source, Source):
            yield type(self.source.dataset)
        elif isinstance(self.source, Generated):
            yield self.source.definition
        yield from (stage.target for stage in self.stages)

    @property
    def pure(self) -> bool:
        return self.source.pure and all(stage.pure for stage in self.stages)

    @property
    def skips(self) -> bool:
        limits = (self.skip_limit, *(stage.skip_limit for stage in self.stages))
        return any(limit is not None for limit in limits) or any(part.skips for part in self._parts)

    def require_devices(self) -> None:
        """Raise now, and say what is missing, if a stage's GPU is not to be had."""
        for stage in self.batch_stages:
            if stage.gpu:
                find_device(stage.gpu)

    def outline(self) -> Outline:
        return outline_of(self)

    def __repr__(self) -> str:
        names = [self.source.name]
        names += ["sample"] if self.order.sampler else []
        names += ["shuffle"] if self.order.shuffled else []
        names += [stage.name for stage in self.record_stages]
        names += [f"batch({self.batching.size})"] if self.batching else []
        names += [stage.name for stage in self.batch_stages]
        extent = f"of {self.order.rows} rows" if self.indexed else "that streams"
        return f"<Pipeline {extent}: {' -> '.join(names)}>"

    # --- Internals

    @property
    def _parts(self) -> Iterable["Pipeline"]:
        return self.source.parts.values() if isinstance(self.source, Mixture) else ()

    def _then(self, stage: Stage) -> "Pipeline":
        if namesakes := sum(name.partition("#")[0] == stage.name for name in self.stage_names):
            stage = replace(stage, suffix=f"#{namesakes + 1}")
        if isinstance(stage.function, Move):
            stage = replace(stage, gpu=stage.function.device if stage.function.device.kind == "GPU" else None)
        elif self.batch_stages:
            stage = replace(stage, gpu=self.batch_stages[-1].gpu)
        if self.batching:
            return replace(self, batch_stages=(*self.batch_stages, stage))
        return replace(self, record_stages=(*self.record_stages, stage))

    def _require_unbatched(self, method: str) -> None:
        if self.batching:
            raise ConfigError(f"{method} must come before batch")


def _makes_rows(stage: RecordStage) -> bool:
    return not isinstance(stage, Stage) or stage.kind == "flat_map"


def _choose_lanes(batch_size: int, wanted: int | None) -> int:
    most = MOST_DEFAULT_LANES if wanted is None else MAX_LANES
    divisors = [count for count in range(1, min(batch_size, most) + 1) if not batch_size % count]
    if wanted is None:
        return divisors[-1]
    lanes = whole_number("lanes", wanted, 1, MAX_LANES)
    if lanes not in divisors:
        raise ConfigError(
            f"lanes={lanes} does not divide the batch size {batch_size}; {nearest(divisors, lanes)} would do"
        )
    return lanes
