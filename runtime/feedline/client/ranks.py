"""Which rows of each global batch are this process's."""

import logging
import os
import sys
from typing import NamedTuple

from feedline.devices.device import Device
from feedline.devices.jax_backend import JaxSharding
from feedline.errors import ConfigError
from feedline.pipeline.arguments import whole_number

log = logging.getLogger("feedline")

_MAX_WORLD_SIZE = 1 << 24


class Place(NamedTuple):
    rank: int
    world_size: int


def find_place(device: Device) -> Place:
    """From the first source that says anything."""
    if _says_yes("torch.utils.data", "get_worker_info"):
        log.warning(
            "each DataLoader worker with a Loader in it reads this rank's whole epoch; use num_workers=0"
        )
    return (
        _from_sharding(device)
        or _from_jax()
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


def _from_sharding(device: Device) -> Place | None:
    # One over this host's devices alone says nothing of the other hosts.
    return (
        Place(device.rank, device.world_size)
        if isinstance(device, JaxSharding) and device.spans_hosts
        else None
    )


def _from_jax() -> Place | None:
    # Asking any earlier would start JAX's back end, and break a later jax.distributed.initialize().
    # On TPU hosts, a back end knows its peers even without that call.
    started = _says_yes("jax.distributed", "is_initialized") or _says_yes(
        "jax._src.xla_bridge", "backends_are_initialized"
    )
    if started and (jax := sys.modules["jax"]).process_count() > 1:
        return Place(jax.process_index(), jax.process_count())
    return None


def _from_torch() -> Place | None:
    if not _says_yes("torch.distributed", "is_initialized"):
        return None
    distributed = sys.modules["torch.distributed"]
    place = Place(distributed.get_rank(), distributed.get_world_size())
    return place if place.world_size > 1 else None


def _says_yes(module: str, question: str) -> bool:
    """False also if the module is not loaded, or this version of it has no such function."""
    ask = getattr(sys.modules.get(module), question, None)
    return bool(ask and ask())
