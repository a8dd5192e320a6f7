"""The pods that run TensorFlow's own dispatcher and workers, and the dispatcher's journal."""

from feedline_operator.api.dataservice import DataService, service_address
from feedline_operator.api.kinds import VOLUME_CLAIM, Manifest
from feedline_operator.dataservice import names
from feedline_operator.dataservice.names import DISPATCHER, WORKER
from feedline_operator.dataservice.servers import server_template
from feedline_operator.objects.merge import merge
from feedline_operator.objects.metadata import child
from feedline_operator.objects.pods import container_overlay, field_variable, volume_overlay

JOURNAL_PATH = "/feedline/journal"

_LAUNCHER = ["feedline", "tensorflow"]


def dispatcher_template(service: DataService) -> Manifest:
    flags = [f"--profiler-port={names.ports(service, DISPATCHER)['profiler']}"]
    if service.spec.dispatcher.storage is None:
        return server_template(service, DISPATCHER, [*_LAUNCHER, DISPATCHER], flags)
    flags.append(f"--journal={JOURNAL_PATH}")
    claim = {"claimName": names.journal_name(service)}
    return merge(
        server_template(service, DISPATCHER, [*_LAUNCHER, DISPATCHER], flags),
        volume_overlay(
            DISPATCHER, "feedline-journal", JOURNAL_PATH, read_only=False, persistentVolumeClaim=claim
        ),
    )


def worker_template(service: DataService) -> Manifest:
    flags = [
        f"--dispatcher={service_address(service.key)}",
        # The dispatcher knows a worker by this name, and gives one that returns under it its tasks back.
        f"--advertise-host=$(POD_NAME).{names.workers_name(service)}.{service.metadata.namespace}.svc",
    ]
    return merge(
        server_template(service, WORKER, [*_LAUNCHER, WORKER], flags),
        container_overlay(WORKER, env=[field_variable("POD_NAME", "metadata.name")]),
    )


def build_journal(service: DataService) -> Manifest | None:
    storage = service.spec.dispatcher.storage
    if storage is None:
        return None
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage.size}}}
    if storage.storage_class_name is not None:
        spec["storageClassName"] = storage.storage_class_name
    return child(service, VOLUME_CLAIM, names.journal_name(service), DISPATCHER, spec=spec)
