"""The variables through which a trainer finds its peers and its data."""

import ipaddress

from feedline.errors import ConfigError
from feedline.tpu.gang import Gang

HOST_INDEX_VARIABLES = ("FEEDLINE_RANK", "TPU_WORKER_ID")
"""The variables that differ between hosts. Each holds the host's index in `Gang.hosts`."""

_JAX_ON_CPU = {
    # JAX looks for TPU peers only where it sees chips, unless it is forced to.
    "JAX_FORCE_TPU_INIT": "1",
    "JAX_PLATFORMS": "cpu",
    # JAX asks the cloud's metadata server for each of these that is absent. Empty means one slice.
    "TPU_SKIP_MDS_QUERY": "1",
    "MEGASCALE_COORDINATOR_ADDRESS": "",
    "MEGASCALE_NUM_SLICES": "",
    "MEGASCALE_SLICE_ID": "",
}


def gang_environment(gang: Gang) -> dict[str, str]:
    """The variables that all hosts share."""
    environment = {"FEEDLINE_JOB": gang.name, "FEEDLINE_WORLD_SIZE": str(len(gang.hosts))}
    environment["FEEDLINE_JOB_NAME"] = gang.job_name
    environment["FEEDLINE_HOSTS"] = ",".join(f"{host}:{gang.coordinator_port}" for host in gang.hosts)
    if gang.service is not None:
        environment["FEEDLINE_SERVICE"] = gang.service
    return environment | _jax_environment(gang)


def host_environment(gang: Gang, index: int) -> dict[str, str]:
    """All the variables of host `index`."""
    if not 0 <= index < len(gang.hosts):
        raise ConfigError(f"there is no host {index} in a gang of {len(gang.hosts)}")
    return gang_environment(gang) | dict.fromkeys(HOST_INDEX_VARIABLES, str(index))


def _jax_environment(gang: Gang) -> dict[str, str]:
    # No JAX_COORDINATOR_ADDRESS: JAX waits for the coordinator's DNS name only when it derives it.
    environment = {
        "TPU_WORKER_HOSTNAMES": ",".join(gang.hosts),
        "JAX_COORDINATOR_PORT": str(gang.coordinator_port),
    }
    if _is_loopback(gang.hosts[0]):
        environment["JAX_COORDINATOR_BIND_ADDRESS"] = gang.coordinator
    # On real TPUs the node's driver describes the hardware, and libtpu reads MEGASCALE_* too.
    return environment | _JAX_ON_CPU if gang.rehearsal else environment


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
