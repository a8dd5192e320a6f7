"""The Indexed Job that runs one trainer on each host of a slice."""

from feedline.tpu import HOST_INDEX_VARIABLES, SliceShape, gang_environment, slice_shape
from feedline_operator.api.kinds import JOB, Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.objects.concessions import customized
from feedline_operator.objects.merge import merge
from feedline_operator.objects.metadata import child, labels
from feedline_operator.objects.pods import base_template, field_variable, variables
from feedline_operator.tpujob.hosts import TRAINER, gang_of, slice_name, subdomain
from feedline_operator.tpujob.placement import build_placement

_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_NOTICE_SECONDS = 3


def build_job(job: TPUJob) -> Manifest:
    shape = slice_shape(job.spec.accelerator, job.spec.topology)
    return child(
        job,
        JOB,
        slice_name(job),
        TRAINER,
        spec={
            "completionMode": "Indexed",
            "completions": shape.hosts,
            "parallelism": shape.hosts,
            # A lone replacement could not rejoin its peers, so one host's failure ends them all.
            "backoffLimit": 0,
            # A pod fails as soon as it is deleted, even if its trainer then saves and exits with 0.
            "podReplacementPolicy": "TerminatingOrFailed",
            "template": _pod_template(job, shape),
        },
    )


def _pod_template(job: TPUJob, shape: SliceShape) -> Manifest:
    trainer = _trainer_container(job)
    environment = variables(gang_environment(gang_of(job)))
    environment += [field_variable(name, _INDEX_FIELD) for name in HOST_INDEX_VARIABLES]

    ours = base_template({"name": trainer, "env": environment})
    template = customized(ours, job.spec.template.to_manifest())
    template["spec"] = _with_delayed_stop(_with_native_sidecars(template["spec"]))
    if not job.spec.rehearsal:
        template = merge(template, build_placement(shape, trainer))
    identity = {
        "metadata": {"labels": labels(job, TRAINER)},
        "spec": {"restartPolicy": "Never", "subdomain": subdomain(job)},
    }
    return merge(template, identity)


def _with_native_sidecars(spec: Manifest) -> Manifest:
    """A pod outlives its trainer for as long as any other entry of `containers` runs."""
    trainer, *others = spec["containers"]
    if not others:
        return spec
    sidecars = [container | {"restartPolicy": "Always"} for container in others]
    return spec | {"containers": [trainer], "initContainers": [*spec.get("initContainers", ()), *sidecars]}


def _with_delayed_stop(spec: Manifest) -> Manifest:
    """The Job controller looks a second late, and counts a deleted pod that has exited with 0 as done."""
    grace = spec.get("terminationGracePeriodSeconds")
    seconds = min(_NOTICE_SECONDS, grace) if isinstance(grace, int) else _NOTICE_SECONDS
    (trainer,) = spec["containers"]
    lifecycle = trainer.get("lifecycle", {})
    if seconds <= 0 or not isinstance(lifecycle, dict):
        return spec
    hooks = {"preStop": {"sleep": {"seconds": seconds}}} | lifecycle
    return spec | {"containers": [trainer | {"lifecycle": hooks}]}


def _trainer_container(job: TPUJob) -> str:
    names = [container.name for container in job.spec.template.spec.containers]
    return TRAINER if TRAINER in names else names[0]
