"""From what users pass as a device to the back end for it."""

import functools
import sys
from typing import Any

from feedline.devices.cupy_backend import CupyDevice, load_cupy
from feedline.devices.device import HOST, Device, own_this_thread
from feedline.devices.handle import TensorHandle
from feedline.devices.jax_backend import JaxDevice, JaxSharding
from feedline.devices.names import DeviceName
from feedline.devices.torch_backend import TorchDevice
from feedline.errors import ConfigError

_process_index: int | None = None


def spread_over_gpus(process_index: int) -> None:
    """From now on a bare `cuda` is this process's share of the GPUs, and not CuPy's current one."""
    global _process_index
    _process_index = process_index
    own_this_thread()


def checked_device(spec: Any) -> Any:
    """A reader's `device` argument, for `find_device`. A bad name is refused now, and no GPU is opened."""
    if spec is None:
        return HOST
    return local_name(spec) if isinstance(spec, str) else spec


def find_device(spec: Any) -> Device:
    """A name, a `torch.device`, a `jax.Device` or a `jax.sharding.Sharding`."""
    if isinstance(spec, Device):
        return spec
    if isinstance(spec, str | DeviceName):
        name = local_name(spec)
        return HOST if name.kind == "CPU" else _gpu(name.index)
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(spec, torch.device):
        return TorchDevice(spec)
    if jax and isinstance(spec, jax.Device):
        return JaxDevice(spec)
    if jax and isinstance(spec, jax.sharding.SingleDeviceSharding):
        return JaxDevice(next(iter(spec.device_set)), spec)
    if jax and isinstance(spec, jax.sharding.Sharding):
        return JaxSharding(spec)
    raise ConfigError(
        f'a device is a name such as "cuda", a torch.device, a jax.Device or a Sharding, not {spec!r}'
    )


def local_name(spec: str | DeviceName) -> DeviceName:
    name = DeviceName.parse(spec) if isinstance(spec, str) else spec
    if name.kind not in ("CPU", "GPU"):
        raise ConfigError(f"{name} cannot be reached by name; give the Loader a jax.Device or a torch.device")
    return name


def handle_if_on_gpu(value: Any) -> TensorHandle | None:
    cupy = sys.modules.get("cupy")
    if cupy is None or not isinstance(value, cupy.ndarray):
        return None
    return TensorHandle(_gpu(value.device.id), value)


def _gpu(index: int | None) -> CupyDevice:
    if index is None:
        runtime = load_cupy().cuda.runtime
        index = runtime.getDevice() if _process_index is None else _process_index % runtime.getDeviceCount()
    return _open_gpu(index)


@functools.cache
def _open_gpu(index: int) -> CupyDevice:
    return CupyDevice(load_cupy(), index)
