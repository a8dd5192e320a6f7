"""The Indexed Jobs of one attempt: one for each slice, and one for TensorFlow's coordinator."""

from collections.abc import Callable
from functools import partial

from feedline.tpu import Gang, coordinator_environment, index_variables, rank_variables, slice_environment
from feedline_operator.api.kinds import JOB, Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.config import OperatorConfig
from feedline_operator.objects.concessions import customized
from feedline_operator.objects.loose import extended, without
from feedline_operator.objects.merge import merge
from feedline_operator.objects.metadata import child, digest, labels
from feedline_operator.objects.pods import base_template, field_variable, tls_overlay, variables
from feedline_operator.tpujob.hosts import (
    ATTEMPT_LABEL,
    GANG_GATE,
    INDEX_ANNOTATION,
    RANK_ANNOTATION,
    SLICE_LABEL,
    SPEC_ANNOTATION,
    TRAINER,
    coordinator_name,
    gang_of,
    shape_of,
    slice_name,
    spec_digest,
    subdomain,
)
from feedline_operator.tpujob.placement import off_the_hosts_pool, off_tpus, on_tpus
from feedline_operator.tpujob.programs import as_tensorflow_server, with_muster

# Kueue would admit each Job or pod that has it by itself, and so half a gang.
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

_PodBuilder = Callable[[list[Manifest]], Manifest]
"""Makes the pod's template from the trainer's variables."""


def build_jobs(job: TPUJob, config: OperatorConfig, tls_secret: str | None = None) -> list[Manifest]:
    """`tls_secret` is that of the job's DataService."""
    gang, pod = gang_of(job), partial(_users_pod, job, config, tls_secret)
    jobs = [_slice_job(job, gang, index, pod) for index in range(gang.slices)]
    return [*jobs, _coordinator_job(job, gang, pod)] if gang.has_coordinator else jobs


def trainer_name(job: TPUJob) -> str:
    names = [container.name for container in job.spec.template.spec.containers]
    return TRAINER if TRAINER in names else names[0]


def _slice_job(job: TPUJob, gang: Gang, index: int, pod: _PodBuilder) -> Manifest:
    name = slice_name(job, index)
    # A pod's spec cannot add a slice's offset to an index. So the operator writes each rank on its pod.
    rank = RANK_ANNOTATION if gang.slices > 1 else INDEX_ANNOTATION
    environment = [
        *variables(slice_environment(gang, index)),
        *(
            field_variable(each, f"metadata.annotations['{INDEX_ANNOTATION}']")
            for each in index_variables(gang)
        ),
        *(field_variable(each, f"metadata.annotations['{rank}']") for each in rank_variables(gang)),
    ]
    template = with_muster(pod(environment), job, gang, name, index)
    if gang.has_coordinator:
        template = as_tensorflow_server(template, job, gang)
    if gang.rehearsal:
        template = off_tpus(template)
    else:
        template = on_tpus(template, shape_of(job), digest([job.metadata.uid, index]))
    return _indexed_job(job, name, gang.hosts_per_slice, template, {SLICE_LABEL: str(index)})


def _coordinator_job(job: TPUJob, gang: Gang, pod: _PodBuilder) -> Manifest:
    name = coordinator_name(job)
    template = pod(variables(coordinator_environment(gang)))
    template = off_tpus(with_muster(template, job, gang, name, 0))
    return _indexed_job(job, name, 1, template if gang.rehearsal else off_the_hosts_pool(template), {})


def _users_pod(
    job: TPUJob, config: OperatorConfig, tls_secret: str | None, environment: list[Manifest]
) -> Manifest:
    """The trainer is its only entry of `containers`, since a pod lives for as long as any of those runs."""
    ours = base_template({"name": trainer_name(job), "env": environment})
    if tls_secret:
        ours = merge(ours, tls_overlay(trainer_name(job), tls_secret))
    merged = customized(merge(ours, config.pod_defaults.trainer), job.spec.template.to_manifest())
    template: Manifest = without(merged, ("metadata", "labels"), {_QUEUE_LABEL})
    trainer, *others = template["spec"]["containers"]
    template["spec"]["containers"] = [trainer]
    if others:
        sidecars = [container | {"restartPolicy": "Always"} for container in others]
        template["spec"] = extended(template["spec"], ("initContainers",), sidecars)
    return template


def _indexed_job(job: TPUJob, name: str, pods: int, template: Manifest, marks: dict[str, str]) -> Manifest:
    # No pod runs until the status records its Job, so a Job that ran is never taken for one yet to be made.
    template = extended(template, ("spec", "schedulingGates"), [{"name": GANG_GATE}])
    ours = {"labels": labels(job, TRAINER) | marks | {ATTEMPT_LABEL: str(job.status.attempt)}}
    identity = {"metadata": ours, "spec": {"restartPolicy": "Never", "subdomain": subdomain(job)}}
    spec = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        # Unlike backoffLimit, this neither replaces a failed pod nor deletes its peers. So every log stays,
        # and a pod that is deleted was deleted by somebody else.
        "backoffLimitPerIndex": 0,
        "template": merge(template, identity),
    }
    metadata = ours | {"annotations": {SPEC_ANNOTATION: spec_digest(job)}}
    return merge(child(job, JOB, name, TRAINER, spec=spec), {"metadata": metadata})
