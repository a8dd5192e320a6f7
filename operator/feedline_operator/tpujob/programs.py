"""The two programs of ours that run in the trainer's image."""

import re

from feedline.tpu import Gang, program_source
from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.objects.loose import map_at, maps_in
from feedline_operator.objects.merge import merge
from feedline_operator.objects.pods import literal
from feedline_operator.tpujob.hosts import host_name, slice_name

MUSTER = "muster"

_PYTHON = re.compile(r"(.*/)?python[0-9.]*")
_INHERITED = ("image", "imagePullPolicy", "securityContext", "terminationMessagePolicy", "workingDir")
_INTERPRETER_VARIABLES = ("PATH", "LD_LIBRARY_PATH")
_OF_THE_USERS_PROGRAM = ("args", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe")


def with_muster(template: Manifest, job: TPUJob, gang: Gang, batch_job: str, slice_index: int) -> Manifest:
    """Adds the init container that waits for the peers and the data service, after all others."""
    arguments = _muster_arguments(job, gang, batch_job, slice_index)
    spec = template["spec"]
    (trainer,) = spec["containers"]
    others = [each for each in spec.get("initContainers", ()) if each["name"] != MUSTER]
    theirs: Manifest = next((each for each in spec.get("initContainers", ()) if each["name"] == MUSTER), {})
    if not arguments and not theirs:
        return template
    ours = {field: trainer[field] for field in _INHERITED if field in trainer} | {
        "name": MUSTER,
        "command": [_python(job, trainer)],
        "args": ["-I", "-c", literal(program_source("muster")), *arguments],
        # A quota may demand these, and they add nothing to the pod's. The chips go to the trainer alone.
        "resources": {
            kind: {
                name: amount for name, amount in map_at(trainer, "resources", kind).items() if "/" not in name
            }
            for kind in ("requests", "limits")
        },
        # The interpreter may depend on these two.
        "env": [each for each in maps_in(trainer.get("env")) if each.get("name") in _INTERPRETER_VARIABLES],
        "volumeMounts": [each for each in maps_in(trainer.get("volumeMounts")) if "subPathExpr" not in each],
    }
    return template | {"spec": spec | {"initContainers": [*others, merge(ours, theirs)]}}


def as_tensorflow_server(template: Manifest, job: TPUJob, gang: Gang) -> Manifest:
    (trainer,) = template["spec"]["containers"]
    command = job.spec.server_command or [
        _python(job, trainer),
        "-c",
        literal(program_source("tensorflow_server")),
        f"--ports={gang.port_of(0)}",
        *([] if gang.rehearsal else ["--tpu"]),
    ]
    server = {"name": trainer["name"], "command": command} | dict.fromkeys(_OF_THE_USERS_PROGRAM)
    return merge(template, {"spec": {"containers": [server]}})


def _muster_arguments(job: TPUJob, gang: Gang, batch_job: str, slice_index: int) -> list[str]:
    arguments = [f"--service={gang.service}"] if gang.service else []
    pods = len(gang.hosts) + gang.has_coordinator
    if pods == 1:
        return arguments
    return [
        *arguments,
        f"--pods={pods}",
        f"--gang={job.metadata.uid}/{gang.attempt}",
        # The Job controller sets this variable, and the kubelet expands it.
        f"--name={host_name(job, batch_job, '$(JOB_COMPLETION_INDEX)')}",
        f"--leader={gang.hosts[0]}:{gang.port_of(0)}",
        f"--peer={host_name(job, slice_name(job, slice_index), '{}')}",
        f"--peers={gang.hosts_per_slice}",
    ]


def _python(job: TPUJob, trainer: Manifest) -> str:
    if job.spec.python:
        return literal(job.spec.python)
    match trainer.get("command"):
        case [str(program), *_] if _PYTHON.fullmatch(program):
            return program
    return "python3"
