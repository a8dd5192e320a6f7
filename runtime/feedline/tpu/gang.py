"""The hosts of one training job."""

from dataclasses import dataclass

from feedline.errors import ConfigError

DEFAULT_JOB_NAME = "worker"
JAX_COORDINATOR_PORT = 8482


@dataclass(frozen=True, kw_only=True)
class Gang:
    """Hosts that start, train and end together.

    Attributes:
        hosts: Each host's name or IPv4 address, in rank order. The first one coordinates.
        name: The job's name in status and metrics.
        service: The data service's `host:port`, if the job reads from one.
        rehearsal: Whether the hosts are CPU machines that stand in for TPU hosts.
        coordinator_port: Where the first host listens for the others.
        job_name: What the resolver calls these hosts, as in `/job:worker/task:0`.
    """

    hosts: tuple[str, ...]
    name: str
    service: str | None = None
    rehearsal: bool = False
    coordinator_port: int = JAX_COORDINATOR_PORT
    job_name: str = DEFAULT_JOB_NAME

    def __post_init__(self) -> None:
        if not self.hosts:
            raise ConfigError("a gang needs at least one host")
        for host in self.hosts:
            # JAX splits the host list at commas and each entry at its first colon, without complaint.
            if not host or any(character in ",:" or character.isspace() for character in host):
                raise ConfigError(f"a host must be a name or an IPv4 address with no port, not {host!r}")
        if not 0 < self.coordinator_port < 65536:
            raise ConfigError(f"the coordinator's port must be 1 to 65535, not {self.coordinator_port}")

    @property
    def coordinator(self) -> str:
        return f"{self.hosts[0]}:{self.coordinator_port}"
