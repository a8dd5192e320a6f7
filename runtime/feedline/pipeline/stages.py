"""Frozen descriptions of a pipeline's stages."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from feedline.devices.lookup import find_device
from feedline.devices.names import DeviceName
from feedline.devices.nests import arrived, start_moving
from feedline.errors import ConfigError
from feedline.pipeline.generators import stage_generator, stage_generators
from feedline.pipeline.nest import detach, to_plain
from feedline.pipeline.plan import Tail


@dataclass(frozen=True)
class Stage:
    """A user's function, applied to each record or to each batch."""

    kind: str
    function: Callable[..., Any]
    pure: bool
    # Counts random_map stages only, so that adding a plain map leaves the augmentations as they were.
    random_index: int | None = None
    # Tells apart stages that would have one name, as two lambdas do.
    suffix: str = ""
    # Where the batch is when the stage ends, if that is not the host.
    gpu: DeviceName | None = None
    # How many bad records it may skip. None if the first stops the run.
    skip_limit: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"{self.kind} needs a function, not {self.function!r}")

    @property
    def target(self) -> Any:
        """The function or class that the user wrote."""
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return function if hasattr(function, "__name__") else type(function)

    @functools.cached_property
    def name(self) -> str:
        return f"{self.kind}({self.target.__name__}){self.suffix}"

    def apply(self, value: Any, row_key: tuple[int, ...]) -> Any:
        if self.random_index is None:
            return self.function(value)
        return self.function(value, stage_generator(self.random_index, row_key))

    def arguments(self, row_keys: Sequence[tuple[int, ...]]) -> Iterator[tuple[Any, ...]]:
        """For each of many rows, what `apply` would give the function after the value."""
        if self.random_index is None:
            return itertools.repeat(())
        return zip(stage_generators(self.random_index, row_keys), strict=True)


@dataclass(frozen=True)
class Packing:
    length: int
    pad_id: int

    @property
    def name(self) -> str:
        return f"pack({self.length})"


@dataclass(frozen=True)
class Shuffling:
    """A shuffle within windows: of a stream's source, or of the rows that `flat_map` or `pack` made."""

    window: int | None

    @property
    def name(self) -> str:
        return f"shuffle({self.window or ''})"


RecordStage = Stage | Packing | Shuffling


def is_one_for_one(stage: RecordStage) -> TypeGuard[Stage]:
    """Whether an indexed pipeline stays indexed after it."""
    return isinstance(stage, Stage) and stage.kind in ("map", "random_map")


@dataclass(frozen=True)
class Move:
    """The function of a `to` stage."""

    device: DeviceName

    @property
    def __name__(self) -> str:
        short = "cuda" if self.device.kind == "GPU" else "cpu"
        return short if self.device.index is None else f"{short}:{self.device.index}"

    def __call__(self, value: Any) -> Any:
        plain = to_plain(value)
        return (
            detach(plain)
            if self.device.kind == "CPU"
            else arrived(start_moving(plain, find_device(self.device)))
        )


@dataclass(frozen=True)
class Batching:
    size: int
    tail: Tail
    mask: str | None
    collate: Stage | None
    lanes: int
