"""A TPUJob's status. It is also all that the operator remembers of a job."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from feedline_operator.api.base import Conditions, Model, Status

State = Literal["Pending", "Running", "Stopping", "Restarting", "Suspended", "Succeeded", "Failed"]
FINAL_STATES = ("Succeeded", "Failed")


class ResolverStatus(Model):
    job_name: str | None = None
    """The hosts' job in device names. TensorFlow on one host has none."""
    master: str
    """The gRPC target of the first host. It is empty for TensorFlow on one host."""


class Incident(Model):
    attempt: int
    """The attempt that it ended."""
    host: str
    """The host name, as `JOB-SLICE-INDEX` or `JOB-coordinator-0`."""
    pod: str | None = None
    """The pod, unless it was gone by then."""
    container: str | None = None
    """The container that exited."""
    exit_code: int | None = None
    """Its exit code."""
    last_words: str | None = None
    """The end of its log."""
    reason: str
    """What happened, in one word."""
    message: str
    """What happened, for people."""
    time: datetime
    """When the container exited, or else when the operator noticed."""


class JobProgress(Model):
    name: str
    """The Job's name."""
    pods: int
    """How many pods it runs."""
    finished: str = ""
    """The indexes that were seen to exit with 0 undisturbed, as in `0,2-5`."""


class Launch(Model):
    time: datetime
    """When the Jobs were created."""
    spec_digest: str
    """Stands for the spec that they were made from."""
    jobs: list[JobProgress]
    """The Jobs."""
    stop_time: datetime | None = None
    """When a host was seen to fail, and the others were told to stop."""


class TPUJobStatus(Status):
    state: State | None = None
    """The conditions in one word."""
    topology: str | None = None
    """The slices' shape, also when the spec gives only a size."""
    hosts: int | None = None
    """The number of hosts in all slices."""
    ready_hosts: int = 0
    """The number of hosts whose pods are ready."""
    resolver: ResolverStatus | None = None
    """The job as a cluster resolver describes it."""
    attempt: int = 0
    """The pods' `FEEDLINE_ATTEMPT`. It counts every restart and every suspension of a launched gang."""
    restarts: int = 0
    """The restarts after a failure, which count against `maxRestarts`."""
    disruptions: int = 0
    """The restarts after a preemption, an eviction, a deletion or the loss of a node, which do not."""
    first_failure: Incident | None = None
    """The first host to fail in the first attempt that failed."""
    last_failure: Incident | None = None
    """The first host to fail in the latest attempt that failed, or the one with a fatal exit code."""
    last_disruption: Incident | None = None
    """The latest disruption."""
    launch: Launch | None = None
    """The attempt under way."""
    backoff_seconds: int | None = None
    """The length of the latest back-off."""
    restart_time: datetime | None = None
    """When the back-off ends."""
    start_time: datetime | None = None
    """When the job was created or last resumed. `activeDeadlineSeconds` counts from here."""
    completion_time: datetime | None = None
    """When it succeeded or failed. `ttlSecondsAfterFinished` counts from here."""
    conditions: Conditions = Field(default_factory=list)
    """`Running` is true while every host has started and none has failed. `Suspended` follows the spec. At
    the end `Succeeded` or `Failed` appears, and is final."""
