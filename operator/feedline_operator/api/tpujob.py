"""TPUJob: one trainer on each host of a TPU slice."""

from typing import Literal

from pydantic import ConfigDict, Field

from feedline.tpu import ACCELERATORS, DEFAULT_JOB_NAME
from feedline_operator.api.base import (
    DNS_LABEL,
    MAX_NAME_LENGTH,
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
from feedline_operator.api.kinds import GROUP, TPU_JOB
from feedline_operator.api.template import Container, OpenModel, PodMetadata

State = Literal["Pending", "Running", "Succeeded", "Failed"]

_TOPOLOGY_RULES = [
    Rule(
        f"self.accelerator != '{name}' || self.topology in {list(accelerator.topologies)}",
        f"the topology of {name} must be one of {', '.join(accelerator.topologies)}",
    )
    for name, accelerator in ACCELERATORS.items()
]
_IMMUTABLE_RULE = Rule("self == oldSelf", "a TPUJob's spec cannot change; delete the job and create it again")


class TrainerPodSpec(OpenModel):
    containers: list[Container] = Field(min_length=1, max_length=64, json_schema_extra=keyed_by("name"))
    """The one named `trainer`, or else the first, gets the chips and the environment. The others become
    sidecars, which start before it and are stopped when it exits."""
    init_containers: list[Container] | None = Field(default=None, json_schema_extra=keyed_by("name"))
    """These come before the sidecars."""
    restart_policy: Literal["Never"] | None = None
    """A host cannot rejoin its peers, so it is never restarted alone."""


class TrainerTemplate(OpenModel):
    metadata: PodMetadata | None = None
    """The pods' metadata."""
    spec: TrainerPodSpec
    """Any fields of a pod's spec."""


class TPUJobSpec(Model):
    model_config = ConfigDict(json_schema_extra=enforce(*_TOPOLOGY_RULES, _IMMUTABLE_RULE))

    accelerator: str = Field(json_schema_extra={"enum": [*ACCELERATORS]})
    """The TPU generation."""
    topology: str = Field(max_length=16)
    """The slice's shape in chips, such as `4x4`. It decides the number of hosts."""
    framework: Literal["jax"] = "jax"
    """The framework whose variables the trainers get."""
    job_name: str = Field(default=DEFAULT_JOB_NAME, max_length=63, pattern="^[A-Za-z][A-Za-z0-9_]*$")
    """The resolver's name for the hosts, as in `/job:worker/task:0`."""
    data_service: str | None = Field(default=None, max_length=MAX_NAME_LENGTH, pattern=DNS_LABEL)
    """A DataService in this namespace. The job starts once it exists, with its address in
    `FEEDLINE_SERVICE`."""
    rehearsal: bool = False
    """Runs the same hosts, names and ranks on CPU nodes."""
    template: TrainerTemplate
    """The pod of each host, merged over the operator's."""


class ResolverStatus(Model):
    job_name: str
    """The hosts' job in device names."""
    master: str
    """The gRPC target of the coordinator, on the first host."""


class TPUJobStatus(Status):
    state: State | None = None
    """The conditions in one word."""
    hosts: int | None = None
    """The number of hosts, which is the trainers' world size."""
    job_uid: str | None = None
    """The uid of the Job that runs the hosts. Once it is set, no other Job is created."""
    resolver: ResolverStatus | None = None
    """The job as a cluster resolver describes it."""
    conditions: Conditions = Field(default_factory=list)
    """`Running` is true from when every host has started until the end. Then `Succeeded` or `Failed`
    appears, and is final."""


class TPUJob(Resource):
    """A training job that runs one pod on each host of a TPU slice."""

    model_config = ConfigDict(json_schema_extra=enforce(*NAME_RULES))

    KIND = TPU_JOB
    OWNER_LABEL = f"{GROUP}/tpu-job"
    COLUMNS = (
        Column("State", "string", ".status.state"),
        Column("Reason", "string", '.status.conditions[?(@.type=="Running")].reason'),
        Column("Accelerator", "string", ".spec.accelerator"),
        Column("Topology", "string", ".spec.topology"),
        Column("Hosts", "integer", ".status.hosts"),
        Column("Rehearsal", "boolean", ".spec.rehearsal", priority=1),
        Column("Age", "date", ".metadata.creationTimestamp"),
    )

    spec: TPUJobSpec
    """What to run. It cannot change."""
    status: TPUJobStatus = Field(default_factory=TPUJobStatus)
    """What the operator last saw."""
