"""TPUJob: one trainer on each host of one or more TPU slices."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from feedline.tpu import DEFAULT_JOB_NAME, JOB_NAME_PATTERN, MAX_JOB_NAME_LENGTH, TOPOLOGY_PATTERN, Framework
from feedline_operator.api.base import (
    DNS_LABEL,
    MAX_NAME_LENGTH,
    NAME_RULES,
    Column,
    Model,
    Resource,
    enforce,
    keyed_by,
)
from feedline_operator.api.kinds import GROUP, TPU_JOB
from feedline_operator.api.template import Container, OpenModel, PodMetadata
from feedline_operator.api.tpujob_rules import spec_rules
from feedline_operator.api.tpujob_status import TPUJobStatus

MAX_SLICES = 256
MAX_BACKOFF_SECONDS = 300

_LABEL_VALUE = "^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$"
_INT32 = 2**31 - 1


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
    model_config = ConfigDict(json_schema_extra=enforce(*spec_rules()))

    accelerator: str = Field(max_length=63, pattern=_LABEL_VALUE)
    """A generation such as `v5e`, a size such as `v5litepod-16` or `v5p-128`, or a node label such as
    `tpu-v6e-slice`."""
    topology: str | None = Field(default=None, max_length=11, pattern=TOPOLOGY_PATTERN)
    """A slice's shape in chips, such as `4x4`. A size stands for its most compact shape."""
    chips_per_host: int | None = Field(default=None, ge=1, le=1024)
    """4, or the whole of a smaller slice, by default. 8 makes `2x4` one host. When it is set, any accelerator
    and any topology that it divides are accepted."""
    slices: int = Field(default=1, ge=1, le=MAX_SLICES)
    """More than one gives multislice."""
    framework: Framework = "jax"
    """The framework whose variables the trainers get."""
    job_name: str = Field(default=DEFAULT_JOB_NAME, max_length=MAX_JOB_NAME_LENGTH, pattern=JOB_NAME_PATTERN)
    """The resolver's name for the hosts, as in `/job:worker/task:0`."""
    data_service: str | None = Field(default=None, max_length=MAX_NAME_LENGTH, pattern=DNS_LABEL)
    """A DataService in this namespace. The trainers start once it answers, with its address in
    `FEEDLINE_SERVICE`."""
    rehearsal: bool = False
    """Runs the same hosts, names and ranks on CPU nodes."""
    max_restarts: int = Field(default=3, ge=0, le=_INT32)
    """How often the gang restarts after a failure. Disruptions and suspensions do not count."""
    fatal_exit_codes: list[Annotated[int, Field(ge=1, le=255)]] | None = Field(default=None, max_length=255)
    """Exit codes that fail the job with no restart."""
    backoff_seconds: int = Field(default=10, ge=0, le=MAX_BACKOFF_SECONDS)
    """The wait before a restart. It doubles each time, up to 5 minutes, until an attempt lasts 10 minutes."""
    suspend: bool = False
    """Deletes the pods until it is false again."""
    active_deadline_seconds: int | None = Field(default=None, ge=1, le=_INT32)
    """Fails the job this long after it was created or last resumed, waits and restarts included."""
    ttl_seconds_after_finished: int | None = Field(default=None, ge=0, le=_INT32)
    """Deletes the job, with its pods and their logs, this long after it succeeds or fails."""
    python: str | None = Field(default=None, min_length=1, max_length=4096)
    """The interpreter in the trainer's image, which waits for the peers and runs TensorFlow's servers. By
    default the trainer's command, if that is a Python, and else `python3`."""
    server_command: list[Annotated[str, Field(max_length=65536)]] | None = Field(
        default=None, min_length=1, max_length=64
    )
    """Replaces the built-in TensorFlow server on each host. It must listen on port 8470."""
    template: TrainerTemplate
    """The pod of each host, merged over the operator's."""


class TPUJob(Resource):
    """A training job that runs one pod on each host of its TPU slices, and restarts them together."""

    model_config = ConfigDict(json_schema_extra=enforce(*NAME_RULES))

    KIND = TPU_JOB
    OWNER_LABEL = f"{GROUP}/tpu-job"
    COLUMNS = (
        Column("State", "string", ".status.state"),
        Column("Reason", "string", '.status.conditions[?(@.type=="Running")].reason'),
        Column("Accelerator", "string", ".spec.accelerator"),
        Column("Topology", "string", ".status.topology"),
        Column("Hosts", "integer", ".status.hosts"),
        Column("Ready", "integer", ".status.readyHosts"),
        Column("Restarts", "integer", ".status.restarts"),
        Column("Disruptions", "integer", ".status.disruptions"),
        Column("Slices", "integer", ".spec.slices", priority=1),
        Column("Framework", "string", ".spec.framework", priority=1),
        Column("Rehearsal", "boolean", ".spec.rehearsal", priority=1),
        Column("Age", "date", ".metadata.creationTimestamp"),
    )

    spec: TPUJobSpec
    """What to run. The rules below say which fields can change."""
    status: TPUJobStatus = Field(default_factory=TPUJobStatus)
    """What the operator last saw."""
