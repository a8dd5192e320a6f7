"""A gang as a cluster resolver describes it."""

from dataclasses import dataclass
from typing import Self

from feedline.tpu.gang import Gang


@dataclass(frozen=True, kw_only=True)
class Resolver:
    """`master` is the coordinator's gRPC target, and `job_name` is the hosts' job in device names."""

    master: str
    job_name: str

    @classmethod
    def for_gang(cls, gang: Gang) -> Self:
        return cls(master=f"grpc://{gang.coordinator}", job_name=gang.job_name)
