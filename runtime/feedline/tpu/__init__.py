"""What a training job looks like from the inside: its slice, its peers and its environment."""

from feedline.tpu.environment import HOST_INDEX_VARIABLES, gang_environment, host_environment
from feedline.tpu.gang import DEFAULT_JOB_NAME, Gang
from feedline.tpu.resolver import Resolver, reader_device
from feedline.tpu.topology import ACCELERATORS, Accelerator, SliceShape, slice_shape

__all__ = [
    "ACCELERATORS",
    "DEFAULT_JOB_NAME",
    "HOST_INDEX_VARIABLES",
    "Accelerator",
    "Gang",
    "Resolver",
    "SliceShape",
    "gang_environment",
    "host_environment",
    "reader_device",
    "slice_shape",
]
