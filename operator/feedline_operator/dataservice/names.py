"""The components of a DataService, and their names and ports."""

from feedline_operator.api.dataservice import DISPATCHER_PORT, DataService

DISPATCHER = "dispatcher"
WORKER = "worker"

HTTP_PORT = 5080
DISPATCHER_PORTS = {"grpc": DISPATCHER_PORT, "http": HTTP_PORT}
WORKER_PORTS = {"grpc": 5051, "data": 5052, "http": HTTP_PORT}


def dispatcher_name(service: DataService) -> str:
    return f"{service.metadata.name}-dispatcher"


def workers_name(service: DataService) -> str:
    return f"{service.metadata.name}-workers"


def profiler_name(service: DataService) -> str:
    return f"{service.metadata.name}-profiler"
