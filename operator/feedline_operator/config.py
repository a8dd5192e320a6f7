"""What an administrator decides when installing the operator."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OperatorConfig:
    worker_image: str
    """The image of a DataService that names none."""
    gpu_worker_image: str
    """The image of its workers, if they have GPUs."""
