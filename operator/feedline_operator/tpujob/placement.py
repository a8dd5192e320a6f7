"""What puts a slice's pods on GKE's TPU nodes."""

from feedline.tpu import SliceShape
from feedline_operator.api.kinds import Manifest

TPU_RESOURCE = "google.com/tpu"


def build_placement(shape: SliceShape, trainer: str) -> Manifest:
    """A pod template to lay over the user's: a pod that takes only some of its host's chips cannot run."""
    chips = {TPU_RESOURCE: str(shape.chips_per_host)}
    return {
        "spec": {
            "nodeSelector": {
                "cloud.google.com/gke-tpu-accelerator": shape.accelerator.node_label,
                "cloud.google.com/gke-tpu-topology": shape.topology,
            },
            "tolerations": [{"key": TPU_RESOURCE, "operator": "Exists"}],
            "containers": [{"name": trainer, "resources": {"requests": chips, "limits": dict(chips)}}],
        }
    }
