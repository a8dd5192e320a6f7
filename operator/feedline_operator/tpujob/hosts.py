"""The hosts of a TPUJob, and the names through which they find each other."""

from feedline.tpu import Gang, slice_shape
from feedline_operator.api.dataservice import service_address
from feedline_operator.api.kinds import Key
from feedline_operator.api.tpujob import TPUJob

TRAINER = "trainer"


def slice_name(job: TPUJob, index: int = 0) -> str:
    """The name of one slice's Job."""
    return f"{job.metadata.name}-{index}"


def subdomain(job: TPUJob) -> str:
    """The name of the headless Service."""
    return f"{job.metadata.name}-hosts"


def data_service_key(job: TPUJob) -> Key | None:
    return Key(job.metadata.namespace, job.spec.data_service) if job.spec.data_service else None


def gang_of(job: TPUJob) -> Gang:
    hosts = slice_shape(job.spec.accelerator, job.spec.topology).hosts
    data_service = data_service_key(job)
    return Gang(
        # The Job controller gives each pod the hostname JOB-INDEX.
        hosts=tuple(f"{slice_name(job)}-{index}.{subdomain(job)}" for index in range(hosts)),
        name=job.metadata.name,
        service=service_address(data_service) if data_service else None,
        rehearsal=job.spec.rehearsal,
        job_name=job.spec.job_name,
    )
