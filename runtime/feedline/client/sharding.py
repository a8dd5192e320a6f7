"""What a JAX sharding needs of a pipeline. Other devices take anything."""

from typing import Any

import numpy as np

from feedline.devices.device import Device
from feedline.devices.jax_backend import JaxSharding
from feedline.errors import ConfigError, DeviceError
from feedline.pipeline.nest import FieldError, Path
from feedline.pipeline.plan import Plan


def require_fit(device: Device, plan: Plan) -> None:
    """Refuse at the start what a sharding could not take at some step."""
    if not isinstance(device, JaxSharding):
        return
    if plan.outline.batch_size is None:
        raise ConfigError("a sharding shares out the rows of a batch, so the pipeline needs .batch(size)")
    reading = plan.reading
    if device.spans_hosts and (reading.rank, reading.world_size) != (device.rank, device.world_size):
        raise ConfigError(
            f"the sharding makes this host rank {device.rank} of {device.world_size}, "
            f"and not {reading.rank} of {reading.world_size}; leave rank and world_size out"
        )
    shards = device.local_shards * reading.world_size
    if plan.batch % shards:
        raise ConfigError(
            f"the global batch size {plan.batch} is not a multiple of the {shards} shards of its rows"
        )
    if plan.outline.tail == "keep" and not reading.repeat and plan.lanes and shards > 1:
        raise ConfigError(
            f'a stream ends in short batches, which {shards} shards cannot share; use tail="pad" or "drop"'
        )
    if plan.outline.tail == "keep" and not reading.repeat and plan.rows % shards:
        raise ConfigError(
            f"the last batch has {plan.rows % plan.batch} rows, which {shards} shards cannot share; "
            'use tail="pad" or "drop"'
        )


def misfit(device: Device, data: Any, rows: int) -> DeviceError | None:
    """A sharding joins the hosts' first axes, which is right only if those are the rows."""
    try:
        if isinstance(device, JaxSharding):
            _require_rows(device, data, rows, ())
    except FieldError as error:
        return DeviceError(str(error))
    return None


def _require_rows(device: Device, value: Any, rows: int, path: Path) -> None:
    if isinstance(value, np.ndarray) and device.takes(value) and len(value) != rows:
        raise FieldError(path, f"has shape {value.shape}, and a sharding needs this host's {rows} rows first")
    one_for_each_row = isinstance(value, list) and len(value) == rows
    if one_for_each_row and any(isinstance(row, np.ndarray | dict | tuple) for row in value):
        raise FieldError(path, "is a list with an item for each row, and a sharding needs them stacked")
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _require_rows(device, item, rows, (*path, key))
