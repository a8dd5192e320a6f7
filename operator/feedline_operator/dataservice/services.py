"""The Services of a DataService."""

from feedline_operator.api.dataservice import DISPATCHER_PORT, DataService
from feedline_operator.api.kinds import SERVICE, Manifest
from feedline_operator.dataservice import names
from feedline_operator.objects.metadata import child, selector

_APP_PROTOCOLS = {"grpc": "grpc", "data": "tcp", "http": "http"}


def build_services(service: DataService) -> list[Manifest]:
    profiler = _service(service, names.profiler_name(service), names.DISPATCHER, {"grpc": DISPATCHER_PORT})
    return [
        _service(service, service.metadata.name, names.DISPATCHER, names.DISPATCHER_PORTS),
        *([profiler] if service.spec.profiler.enabled else []),
        # Headless, as readers choose their workers themselves.
        _service(service, names.workers_name(service), names.WORKER, names.WORKER_PORTS, clusterIP="None"),
    ]


def _service(service: DataService, name: str, component: str, ports: dict[str, int], **spec: str) -> Manifest:
    return child(
        service,
        SERVICE,
        name,
        component,
        spec={
            **spec,
            "selector": selector(service, component),
            "ports": [
                {"name": port, "port": number, "targetPort": number, "appProtocol": _APP_PROTOCOLS[port]}
                for port, number in ports.items()
            ],
        },
    )
