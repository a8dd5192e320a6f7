"""Frozen descriptions of a pipeline's stages."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.errors import ConfigError
from feedline.pipeline.keys import stage_generator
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


@dataclass(frozen=True)
class Batching:
    size: int
    tail: Tail
    mask: str | None
    collate: Stage | None
