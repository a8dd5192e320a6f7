"""Which rows of each global batch are this process's."""

import os
import sys
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.pipeline.arguments import whole_number

_MAX_WORLD_SIZE = 1 << 24


class Place(NamedTuple):
    rank: int
    world_size: int


def find_place() -> Place:
    """From the first source that says anything."""
    return (
        _from_jax()
        or _from_torch()
        or _from_environment("RANK", "WORLD_SIZE")
        or _from_environment("FEEDLINE_RANK", "FEEDLINE_WORLD_SIZE")
        or Place(0, 1)
    )


def checked_place(rank_name: str, rank: object, size_name: str, size: object) -> Place | None:
    if rank is None and size is None:
        return None
    # A guess here would have every process read the same rows, or some rows go unread.
    if rank is None:
        raise ConfigError(f"{size_name} is set but {rank_name} is not; set both or neither")
    if size is None:
        raise ConfigError(f"{rank_name} is set but {size_name} is not; set both or neither")
    world_size = whole_number(size_name, size, 1, _MAX_WORLD_SIZE)
    return Place(whole_number(f"with {size_name}={size}, {rank_name}", rank, 0, world_size - 1), world_size)


def _from_environment(rank_name: str, size_name: str) -> Place | None:
    def read(name: str) -> object:
        text = os.environ.get(name, "").strip()
        return int(text) if text.isdecimal() else text or None

    return checked_place(rank_name, read(rank_name), size_name, read(size_name))


def _from_jax() -> Place | None:
    # Asking for the process count any earlier would start JAX's back end, and break a later initialize().
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized() and jax.process_count() > 1:
        return Place(jax.process_index(), jax.process_count())
    return None


def _from_torch() -> Place | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        place = Place(distributed.get_rank(), distributed.get_world_size())
        return place if place.world_size > 1 else None
    return None
