"""The ways to begin a pipeline from users' own objects."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from feedline.errors import ConfigError
from feedline.pipeline.arguments import require_choice
from feedline.pipeline.builder import Pipeline, from_mixture, from_shards, from_source
from feedline.pipeline.generated import is_iterable_dataset, open_iterable, open_shards
from feedline.pipeline.mixture import Mixture, Until
from feedline.pipeline.schedule import Schedule
from feedline.pipeline.sources import open_source
from feedline.pipeline.stages import Stage


def source(obj: Any, *, pure: bool = False) -> Pipeline:
    """Begin a pipeline over anything with `__len__` and `__getitem__`, or over a dict of arrays.

    An iterable dataset, such as PyTorch's or Hugging Face's, becomes a stream.

    `pure=True` says that reading a record draws from no global random generator and reuses no buffer. It
    saves seeding those generators, lets a batch be read with `__getitems__`, and lets slow reads overlap.
    """
    if is_iterable_dataset(obj):
        return from_shards(open_iterable(obj, pure))
    return from_source(open_source(obj, pure))


def stream(
    shards: Iterable[Any], read: Callable[[Any], Iterable[Any]] | None = None, *, pure: bool = False
) -> Pipeline:
    """Begin a stream: `read(shard)` yields a shard's records, the same ones in the same order every time.

    With no `read`, `shards` is an iterable dataset.
    """
    if read is None:
        if not is_iterable_dataset(shards):
            raise ConfigError(
                "stream takes a list of shards and a function that reads one, or an iterable dataset"
            )
        return from_shards(open_iterable(shards, pure))
    target = Stage("stream", read, pure).target
    return from_shards(open_shards(shards, read, target, pure))


def mix(
    pipelines: Mapping[str, Pipeline],
    weights: Mapping[str, float] | Mapping[int, Mapping[str, float]],
    *,
    until: Until = "first",
) -> Pipeline:
    """Take rows from several pipelines in turn, in proportion to `weights`.

    `weights` is `{name: weight}`, or a schedule `{start_row: {name: weight}}`. An epoch ends when the first
    source does, or with `until="all"` when the last one does, the others being repeated.
    """
    require_choice("until", until, get_args(Until))
    if not isinstance(pipelines, Mapping) or not pipelines:
        raise ConfigError("mix takes a dict of names and pipelines")
    for name, pipeline in pipelines.items():
        if not (isinstance(name, str) and isinstance(pipeline, Pipeline)):
            raise ConfigError(
                f"mix takes names and pipelines, but {name!r} is a {type(pipeline).__qualname__}"
            )
        if pipeline.batching:
            raise ConfigError(f"the mix's source {name!r} is batched; mix first, and then batch")
    return from_mixture(Mixture(pipelines, Schedule(weights, list(pipelines)), until))
