"""The pipeline that users describe. Building one reads no record."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from feedline.devices.lookup import find_device, local_name
from feedline.errors import ConfigError
from feedline.pipeline.arguments import require_choice, whole_number
from feedline.pipeline.observer import COLLATE
from feedline.pipeline.order import Order, Sampler
from feedline.pipeline.plan import Outline, Tail
from feedline.pipeline.sources import Source, open_source
from feedline.pipeline.stages import Batching, Move, Stage


def source(obj: Any, *, pure: bool = False) -> "Pipeline":
    """Begin a pipeline over anything with `__len__` and `__getitem__`, or over a dict of arrays.

    `pure=True` says that reading a record draws from no global random generator and reuses no buffer. It
    saves seeding those generators, and lets a batch be read with `__getitems__`.
    """
    opened = open_source(obj, pure)
    return Pipeline(opened, Order(opened.size))


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """An immutable recipe for batches. Start one with `source`; each method returns a new pipeline."""

    source: Source
    order: Order
    record_stages: tuple[Stage, ...] = ()
    batching: Batching | None = None
    batch_stages: tuple[Stage, ...] = ()

    def shuffle(self) -> "Pipeline":
        """Visit the records in a new order each epoch, chosen by the loader's seed."""
        self._require_unbatched("shuffle")
        return replace(self, order=replace(self.order, shuffled=True))

    def sample(self, weights: ArrayLike, count: int) -> "Pipeline":
        """Make an epoch `count` draws with replacement. `weights[i]` belongs to the source's record `i`."""
        self._require_unbatched("sample")
        if self.order.sampler:
            raise ConfigError("a pipeline can sample only once")
        sampler = Sampler(weights, whole_number("sample's count", count), self.order.records)
        return replace(self, order=replace(self.order, sampler=sampler))

    def map(self, fn: Callable[[Any], Any], *, pure: bool = False) -> "Pipeline":
        """Apply `fn` to each record, or after `batch` to each rank's part of a batch."""
        return self._then(Stage("map", fn, pure))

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
    ) -> "Pipeline":
        """Group records into global batches of `size`, which the ranks share equally.

        `tail` says what becomes of a short last batch: `keep` delivers it, `drop` leaves it out, and `pad`
        fills it with real rows marked invalid. `mask` names a field of the batch that gets those marks.
        `collate` turns a rank's list of records into its batch, in place of stacking.
        """
        if self.batching:
            raise ConfigError("a pipeline can batch only once")
        require_choice("tail", tail, get_args(Tail))
        if mask is not None and not (isinstance(mask, str) and mask):
            raise ConfigError(f"mask must be the name of a field, not {mask!r}")
        if mask and collate is list:
            raise ConfigError("mask needs a dict and collate=list gives a list; read loader.steps() instead")
        collator = None if collate is None else Stage("collate", collate, pure=collate is list)
        return replace(self, batching=Batching(whole_number("the batch size", size, 1), tail, mask, collator))

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every function of the user's, in the order that they run."""
        collate = (self.batching.collate,) if self.batching and self.batching.collate else ()
        return self.record_stages + collate + self.batch_stages

    @property
    def stage_names(self) -> list[str]:
        """The source, the stages and collate, as errors, costs and traces name them."""
        names = [self.source.name, *(stage.name for stage in self.record_stages)]
        if self.batching:
            names.append(self.batching.collate.name if self.batching.collate else COLLATE)
        return names + [stage.name for stage in self.batch_stages]

    @property
    def pure(self) -> bool:
        return self.source.pure and all(stage.pure for stage in self.stages)

    def require_devices(self) -> None:
        """Raise now, and say what is missing, if a stage's GPU is not to be had."""
        for stage in self.batch_stages:
            if stage.gpu:
                find_device(stage.gpu)

    def outline(self) -> Outline:
        fingerprint, rows = self.order.fingerprint(), self.order.rows
        if self.batching is None:
            return Outline(fingerprint, rows, None, "keep", None)
        return Outline(fingerprint, rows, self.batching.size, self.batching.tail, self.batching.mask)

    def __repr__(self) -> str:
        names = [self.source.name]
        names += ["sample"] if self.order.sampler else []
        names += ["shuffle"] if self.order.shuffled else []
        names += [stage.name for stage in self.record_stages]
        names += [f"batch({self.batching.size})"] if self.batching else []
        names += [stage.name for stage in self.batch_stages]
        return f"<Pipeline of {self.order.rows} rows: {' -> '.join(names)}>"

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
