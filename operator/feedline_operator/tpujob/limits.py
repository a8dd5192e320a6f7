"""Refuses a spec that the API server lets through, and that no pod could run."""

from feedline.tpu import ConfigError, Gang, coordinator_environment, slice_environment
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.objects.conditions import Problem
from feedline_operator.objects.loose import map_at
from feedline_operator.objects.quantities import amount_of
from feedline_operator.tpujob.hosts import gang_of, shape_of
from feedline_operator.tpujob.job import trainer_name
from feedline_operator.tpujob.placement import TPU_RESOURCE

# Linux's limit on NAME=VALUE with its closing zero. Past it, a program cannot be started.
MAX_VARIABLE_BYTES = 128 * 1024


def problem_with(job: TPUJob) -> Problem | None:
    try:
        gang = gang_of(job)
    except ConfigError as error:
        return Problem("InvalidSpec", str(error))
    message = _oversized_variable(gang) or (None if gang.rehearsal else _wrong_chips(job))
    return Problem("InvalidSpec", message) if message else None


def _oversized_variable(gang: Gang) -> str | None:
    # The last slice has the longest names.
    environment = slice_environment(gang, gang.slices - 1)
    if gang.has_coordinator:
        environment |= coordinator_environment(gang)
    for name, value in environment.items():
        if (size := len(f"{name}={value}") + 1) > MAX_VARIABLE_BYTES:
            return (
                f"{name} would take {size} bytes for {gang.hosts_per_slice} hosts, and Linux allows "
                f"{MAX_VARIABLE_BYTES}; give the job a shorter name"
            )
    return None


def _wrong_chips(job: TPUJob) -> str | None:
    chips = shape_of(job).chips_per_host
    pod = job.spec.template.spec
    for container in (*pod.containers, *(pod.init_containers or ())):
        due = chips if container.name == trainer_name(job) else 0
        for kind in ("requests", "limits"):
            asked = map_at(container.to_manifest(), "resources", kind).get(TPU_RESOURCE)
            if asked is not None and amount_of(asked) != due:
                return (
                    f"Container {container.name} asks for {asked} of {TPU_RESOURCE}, but the trainer takes "
                    f"all {chips} chips of its host; leave that out, or set chipsPerHost"
                )
    return None
