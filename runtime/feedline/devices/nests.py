"""Moves the arrays of a nest, and leaves the rest as it is."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.devices.copies import SpanSink, copy_to
from feedline.devices.device import HOST, Device
from feedline.devices.executor import OrderedExecutor
from feedline.devices.handle import TensorHandle


def start_moving(
    nest: Any,
    device: Device,
    executor: OrderedExecutor | None = None,
    *,
    sink: SpanSink | None = None,
) -> Any:
    """The nest with a handle in place of each array that belongs on `device`. Nothing is waited for."""

    def start(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and device.takes(array := np.asarray(leaf)):
            leaf = TensorHandle(HOST, array)
        # No mirror, so that the source's memory is free as soon as the copy ends.
        return (
            copy_to(leaf, device, executor, mirror=False, sink=sink)
            if isinstance(leaf, TensorHandle)
            else leaf
        )

    return _map(start, nest)


def arrived(nest: Any) -> Any:
    """Waits for every handle, and puts its tensor in its place."""
    return _map(_tensor, nest)


def _tensor(leaf: Any) -> Any:
    return leaf.wait() if isinstance(leaf, TensorHandle) else leaf


def _map(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) is dict:
        return {key: _map(function, item) for key, item in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)([_map(function, item) for item in nest])
    return function(nest)
