"""The TPU slices that exist, and how each one divides into hosts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from feedline.errors import ConfigError

CHIPS_PER_HOST = 4


@dataclass(frozen=True)
class Accelerator:
    """One TPU generation. `node_label` is its value of `cloud.google.com/gke-tpu-accelerator`."""

    node_label: str
    topologies: tuple[str, ...]


ACCELERATORS: Mapping[str, Accelerator] = {
    # GKE also sells 2x4 as one host of eight chips. Here it is two hosts of four.
    "v5e": Accelerator(
        node_label="tpu-v5-lite-podslice",
        topologies=("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"),
    ),
}


@dataclass(frozen=True)
class SliceShape:
    """One slice. A host is one Kubernetes node, and runs one trainer."""

    accelerator: Accelerator
    topology: str
    hosts: int
    chips_per_host: int


def slice_shape(accelerator: str, topology: str) -> SliceShape:
    """Looks a slice up, such as `("v5e", "4x4")`."""
    generation = ACCELERATORS.get(accelerator)
    if generation is None:
        raise ConfigError(f"unknown accelerator {accelerator!r}; use one of {', '.join(ACCELERATORS)}")
    if topology not in generation.topologies:
        raise ConfigError(
            f"{accelerator} has no topology {topology!r}; use one of {', '.join(generation.topologies)}"
        )
    chips = math.prod(int(side) for side in topology.split("x"))
    chips_per_host = min(chips, CHIPS_PER_HOST)
    return SliceShape(generation, topology, chips // chips_per_host, chips_per_host)
