"""The Deployments of the dispatcher and the workers."""

import json

from feedline_operator.api.dataservice import DataService, service_address
from feedline_operator.api.kinds import DEPLOYMENT, Manifest
from feedline_operator.api.template import PodTemplate
from feedline_operator.config import OperatorConfig
from feedline_operator.dataservice import names
from feedline_operator.dataservice.gpus import PROCESSES_PER_GPU, build_gpu_placement
from feedline_operator.objects.concessions import customized
from feedline_operator.objects.drift import stamped
from feedline_operator.objects.merge import merge
from feedline_operator.objects.metadata import child, labels, selector
from feedline_operator.objects.pods import base_template, field_variable, literal, tls_overlay

CODE_PATH = "/feedline/code"

_DRAIN_SECONDS = 20
_GRACE_SECONDS = _DRAIN_SECONDS + 10
_DEFAULT_REQUESTS = {
    names.DISPATCHER: {"cpu": "50m", "memory": "128Mi"},
    names.WORKER: {"cpu": "100m", "memory": "256Mi"},
}


def build_dispatcher(service: DataService, config: OperatorConfig) -> Manifest:
    template = _server_template(service, config.worker_image, names.DISPATCHER, names.DISPATCHER_PORTS, [])
    template = _customize(names.DISPATCHER, template, service.spec.dispatcher.template)
    return _deployment(service, names.dispatcher_name(service), names.DISPATCHER, 1, template)


def build_workers(service: DataService, config: OperatorConfig, code_copy: str | None) -> Manifest:
    """`code_copy` names the ConfigMap to import from, if there is one."""
    workers = service.spec.workers
    image = config.gpu_worker_image if workers.gpus else config.worker_image
    template = _server_template(service, image, names.WORKER, names.WORKER_PORTS, _worker_arguments(service))
    container = template["spec"]["containers"][0]
    container["env"].append(field_variable("POD_IP", "status.podIP"))
    if code_copy is not None:
        container["args"].append(f"--path={CODE_PATH}")
        container["volumeMounts"].append({"name": "feedline-code", "mountPath": CODE_PATH, "readOnly": True})
        template["spec"]["volumes"].append({"name": "feedline-code", "configMap": {"name": code_copy}})
    template = _customize(names.WORKER, template, workers.template)
    if workers.gpus:
        template = merge(template, build_gpu_placement(workers.gpus))
    return _deployment(service, names.workers_name(service), names.WORKER, workers.replicas, template)


def _worker_arguments(service: DataService) -> list[str]:
    arguments = [
        f"--dispatcher={service_address(service.key)}",
        f"--data-port={names.WORKER_PORTS['data']}",
        "--advertise-host=$(POD_IP)",
        f"--drain-timeout={_DRAIN_SECONDS}",
    ]
    if processes := service.spec.workers.processes or PROCESSES_PER_GPU * service.spec.workers.gpus:
        arguments.append(f"--processes={processes}")
    for pipeline in service.spec.pipelines:
        arguments.append(literal(f"--pipeline={pipeline.name}={pipeline.entrypoint}"))
        if pipeline.args:
            arguments.append(literal(f"--args={pipeline.name}={json.dumps(pipeline.args, sort_keys=True)}"))
    return arguments


def _server_template(
    service: DataService, default_image: str, component: str, ports: dict[str, int], arguments: list[str]
) -> Manifest:
    if not service.spec.profiler.enabled:
        arguments = [*arguments, "--no-profiler"]
    template = base_template(
        {
            "name": component,
            "image": service.spec.image or default_image,
            "command": ["feedline", component],
            "args": ["--host=0.0.0.0", f"--port={ports['grpc']}", f"--http-port={ports['http']}", *arguments],
            "ports": [{"name": name, "containerPort": number} for name, number in ports.items()],
            # Importing a framework on a cold node can take minutes.
            "startupProbe": _probe("/healthz", period=1, failures=600),
            "readinessProbe": _probe("/readyz", period=2, failures=3),
            "livenessProbe": _probe("/healthz", period=10, failures=6),
            "securityContext": {"readOnlyRootFilesystem": True},
            "volumeMounts": [{"name": "feedline-tmp", "mountPath": "/tmp"}],
        }
    )
    template["spec"] |= {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "volumes": [{"name": "feedline-tmp", "emptyDir": {}}],
    }
    if service.spec.tls:
        return merge(template, tls_overlay(component, service.spec.tls.secret_name))
    return template


def _probe(path: str, *, period: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": names.HTTP_PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _customize(component: str, ours: Manifest, theirs: PodTemplate | None) -> Manifest:
    template = customized(ours, theirs.to_manifest() if theirs else {})
    # Not merged: our requests could exceed the user's limits, or undercut requests that default to them.
    template["spec"]["containers"][0].setdefault("resources", {"requests": _DEFAULT_REQUESTS[component]})
    return template


def _deployment(
    service: DataService, name: str, component: str, replicas: int, template: Manifest
) -> Manifest:
    return child(
        service,
        DEPLOYMENT,
        name,
        component,
        spec={
            "replicas": replicas,
            # The default, spelt out so that a pause by hand is undone: it would hold back every change.
            "paused": False,
            "selector": {"matchLabels": selector(service, component)},
            # An old pod goes only when its successor is ready, so a broken version takes nothing down.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}},
            "revisionHistoryLimit": 2,
            # The stamp tells the pods of this template from those of earlier ones.
            "template": stamped(merge(template, {"metadata": {"labels": labels(service, component)}})),
        },
    )
