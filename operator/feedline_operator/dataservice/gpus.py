"""What puts workers on NVIDIA GPUs."""

from feedline_operator.api.kinds import Manifest
from feedline_operator.dataservice.names import WORKER

GPU_RESOURCE = "nvidia.com/gpu"
# Each process holds a CUDA context in the GPU's memory, so one for each core could fill it.
PROCESSES_PER_GPU = 2


def build_gpu_placement(gpus: int) -> Manifest:
    """A pod template to lay over the user's, so that their `resources` do not lose the GPUs."""
    devices = {GPU_RESOURCE: str(gpus)}
    return {
        "spec": {
            "tolerations": [{"key": GPU_RESOURCE, "operator": "Exists"}],
            "containers": [{"name": WORKER, "resources": {"requests": devices, "limits": dict(devices)}}],
        }
    }
