"""The hosts of a TPUJob, and the names through which they find each other."""

from feedline.tpu import PORTS, Gang, SliceShape, slice_shape
from feedline_operator.api.dataservice import service_address
from feedline_operator.api.kinds import GROUP, Key
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.api.tpujob_rules import SHAPING_FIELDS
from feedline_operator.objects.metadata import digest

TRAINER = "trainer"
COORDINATOR_SUFFIX = "-coordinator"

ATTEMPT_LABEL = f"{GROUP}/attempt"
SLICE_LABEL = f"{GROUP}/slice"
SPEC_ANNOTATION = f"{GROUP}/spec"
RANK_ANNOTATION = f"{GROUP}/rank"
GANG_GATE = f"{GROUP}/gang"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"


def slice_name(job: TPUJob, index: int | str) -> str:
    """The name of one slice's Job."""
    return f"{job.metadata.name}-{index}"


def coordinator_name(job: TPUJob) -> str:
    """The name of the Job that runs a TensorFlow program."""
    return job.metadata.name + COORDINATOR_SUFFIX


def subdomain(job: TPUJob) -> str:
    """The name of the headless Service."""
    return f"{job.metadata.name}-hosts"


def host_name(job: TPUJob, batch_job: str, index: int | str) -> str:
    """The Job controller gives each pod the hostname JOB-INDEX."""
    return f"{batch_job}-{index}.{subdomain(job)}"


def data_service_key(job: TPUJob) -> Key | None:
    return Key(job.metadata.namespace, job.spec.data_service) if job.spec.data_service else None


def shape_of(job: TPUJob) -> SliceShape:
    return slice_shape(job.spec.accelerator, job.spec.topology, job.spec.chips_per_host)


def gang_of(job: TPUJob) -> Gang:
    data_service = data_service_key(job)
    hosts = host_name(job, slice_name(job, _below(job.spec.slices)), _below(shape_of(job).hosts))
    return Gang(
        addresses=f"{hosts}:{PORTS[job.spec.framework]}",
        name=job.metadata.name,
        framework=job.spec.framework,
        slices=job.spec.slices,
        service=service_address(data_service) if data_service else None,
        rehearsal=job.spec.rehearsal,
        job_name=job.spec.job_name,
        attempt=job.status.attempt,
    )


def spec_digest(job: TPUJob) -> str:
    """Tells of an edit even if the operator missed the suspension that allowed it."""
    spec = job.spec.to_manifest() | {"template": job.spec.template.to_manifest()}
    return digest({field: spec[field] for field in SHAPING_FIELDS if field in spec})


def _below(count: int) -> str:
    return f"{{0..{count - 1}}}" if count > 1 else "0"
