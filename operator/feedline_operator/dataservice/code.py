"""The copy of the user's code that the workers mount."""

from feedline_operator.api.dataservice import DataService
from feedline_operator.api.kinds import CONFIG_MAP, Manifest
from feedline_operator.dataservice.names import WORKER
from feedline_operator.objects.metadata import child, digest


def build_code_copy(service: DataService, source: Manifest) -> Manifest:
    """An immutable copy named by its content: an edit is a rollout, and no pod's files change under it."""
    files = {field: source[field] for field in ("data", "binaryData") if source.get(field)}
    name = f"{service.metadata.name}-code-{digest(files)}"
    return child(service, CONFIG_MAP, name, WORKER, immutable=True, **files)
