"""DataService: a dispatcher and a pool of workers."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from feedline_operator.api.base import (
    NAME_RULES,
    Column,
    Conditions,
    Model,
    Resource,
    Rule,
    Status,
    enforce,
    keyed_by,
)
from feedline_operator.api.kinds import DATA_SERVICE, GROUP, Key, Manifest
from feedline_operator.api.template import PodTemplate

DISPATCHER_PORT = 5050

_OBJECT_NAME = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
_DOTTED_NAME = "[A-Za-z_][A-Za-z0-9_]*([.][A-Za-z_][A-Za-z0-9_]*)*"
_ENTRYPOINT_RULE = Rule(
    f"self.matches('^{_DOTTED_NAME}:{_DOTTED_NAME}$')", "must be MODULE:FUNCTION, such as pipelines:train"
)
_IMPORTABLE_RULE = Rule(
    "!self.startsWith('__main__:')", "workers cannot import __main__; put the function in a module"
)
_SUFFIX_RULE = Rule(
    "!self.metadata.name.matches('-(dispatcher|workers|profiler|hosts)$')",
    "the name must not end in -dispatcher, -workers, -profiler or -hosts, which name the operator's objects",
)


def service_address(service: Key) -> str:
    """Where pods reach the dispatcher through a Service."""
    return f"{service.name}.{service.namespace}.svc:{DISPATCHER_PORT}"


class Pipeline(Model):
    name: str = Field(max_length=63, pattern="^[A-Za-z0-9][-A-Za-z0-9_.]*$")
    """What readers ask for, as in `Loader("train")`."""
    entrypoint: str = Field(max_length=253, json_schema_extra=enforce(_ENTRYPOINT_RULE, _IMPORTABLE_RULE))
    """The function that returns the pipeline, as `MODULE:FUNCTION`."""
    args: dict[str, Any] | None = None
    """Keyword arguments for the function. Readers cannot override them."""


class Code(Model):
    config_map_name: str = Field(max_length=253, pattern=_OBJECT_NAME)
    """A ConfigMap in this namespace. Its files come first on the workers' import path, and editing it
    replaces the workers."""


class Workers(Model):
    replicas: int = Field(default=1, ge=0, le=10_000)
    """The number of worker pods. `kubectl scale` sets it."""
    gpus: int = Field(default=0, ge=0, le=64)
    """NVIDIA GPUs for each pod. Above 0, the pods tolerate the taint `nvidia.com/gpu`."""
    processes: int | None = Field(default=None, ge=1, le=1024)
    """Processes in each pod. By default, two for each GPU. With no GPUs, one for each core of the pod's
    CPU limit, or of its node if it has no limit."""
    template: PodTemplate | None = None
    """A pod template, merged over the operator's. The container is named `worker`."""


class Dispatcher(Model):
    template: PodTemplate | None = None
    """A pod template, merged over the operator's. The container is named `dispatcher`."""


class Profiler(Model):
    enabled: bool = True
    """Whether traces can be captured. If false, there is no Service `NAME-profiler`, and the dispatcher and
    the workers refuse captures. A change replaces their pods."""


class Tls(Model):
    secret_name: str = Field(max_length=253, pattern=_OBJECT_NAME)
    """A Secret in this namespace with `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes it. The pods
    mount it, and pick up a renewed certificate without a restart."""


class DataServiceSpec(Model):
    image: str | None = Field(default=None, min_length=1)
    """The image of the dispatcher and the workers, with `feedline` on its PATH. By default, the worker
    image that the operator was installed with, and its GPU image for workers that have GPUs."""
    code: Code | None = None
    """Python files that are not in the image."""
    pipelines: list[Pipeline] = Field(min_length=1, max_length=64, json_schema_extra=keyed_by("name"))
    """The pipelines on offer."""
    workers: Workers = Workers()
    """The pods that run the pipelines."""
    dispatcher: Dispatcher = Dispatcher()
    """The pod that tells readers where the workers are."""
    profiler: Profiler = Profiler()
    """Traces for XProf and Perfetto."""
    tls: Tls | None = None
    """Mutual TLS on the control, data and profiler ports."""


class DataServiceStatus(Status):
    address: str | None = None
    """The value of `FEEDLINE_SERVICE` for readers in the cluster."""
    profiler_address: str | None = None
    """The address of the profiler Service. Absent when the profiler is turned off."""
    workers: int | None = None
    """The number of worker pods."""
    ready_workers: int | None = None
    """The number of worker pods that serve readers."""
    selector: str | None = None
    """The label selector of the worker pods, for the scale subresource."""
    conditions: Conditions = Field(default_factory=list)
    """`Ready` is true when the dispatcher serves and all the wanted workers serve the current spec."""


class DataService(Resource):
    """A pool of workers that run input pipelines for trainers elsewhere in the cluster."""

    model_config = ConfigDict(json_schema_extra=enforce(*NAME_RULES, _SUFFIX_RULE))

    KIND = DATA_SERVICE
    OWNER_LABEL = f"{GROUP}/data-service"
    COLUMNS = (
        Column("Ready", "string", '.status.conditions[?(@.type=="Ready")].status'),
        Column("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason'),
        Column("Workers", "integer", ".status.readyWorkers"),
        Column("Wanted", "integer", ".spec.workers.replicas"),
        Column("Address", "string", ".status.address"),
        Column("Age", "date", ".metadata.creationTimestamp"),
    )
    SCALE: ClassVar[Manifest | None] = {
        "specReplicasPath": ".spec.workers.replicas",
        "statusReplicasPath": ".status.workers",
        "labelSelectorPath": ".status.selector",
    }

    spec: DataServiceSpec
    """What to run."""
    status: DataServiceStatus = Field(default_factory=DataServiceStatus)
    """What the operator last saw."""
