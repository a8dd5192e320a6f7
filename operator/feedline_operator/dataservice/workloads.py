"""The Deployments, or the StatefulSet, that keep the dispatcher and the workers running."""

from feedline_operator.api.dataservice import DataService, Defaults
from feedline_operator.api.kinds import DEPLOYMENT, STATEFUL_SET, Kind, Manifest
from feedline_operator.dataservice import names, native, tensorflow
from feedline_operator.dataservice.gpus import build_gpu_placement
from feedline_operator.dataservice.names import DISPATCHER, WORKER
from feedline_operator.dataservice.servers import customize
from feedline_operator.objects.drift import stamped
from feedline_operator.objects.merge import merge
from feedline_operator.objects.metadata import child, labels, selector

# An old pod goes only when its successor is ready, so a broken version takes nothing down.
_SURGE = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}}


def workers_kind(service: DataService) -> Kind:
    return DEPLOYMENT if service.spec.engine == "native" else STATEFUL_SET


def build_dispatcher(service: DataService, defaults: Defaults) -> Manifest:
    engine = native if service.spec.engine == "native" else tensorflow
    template = customize(
        engine.dispatcher_template(service), defaults.dispatcher, service.spec.dispatcher.template
    )
    # TensorFlow's dispatcher has state, which two at once would split.
    strategy = _SURGE if engine is native else {"type": "Recreate"}
    spec = _spec(service, DISPATCHER, 1, template) | _rollout(strategy)
    return child(service, DEPLOYMENT, names.dispatcher_name(service), DISPATCHER, spec=spec)


def build_workers(service: DataService, defaults: Defaults, replicas: int, code_copy: str | None) -> Manifest:
    """`code_copy` names the ConfigMap to import from, if there is one."""
    workers, name = service.spec.workers, names.workers_name(service)
    if service.spec.engine == "native":
        ours, settings = native.worker_template(service, code_copy), _rollout(_SURGE)
    else:
        ours = tensorflow.worker_template(service)
        settings = {
            "serviceName": name,
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
        }
    template = customize(ours, defaults.worker, workers.template)
    if workers.gpus:
        template = merge(template, build_gpu_placement(workers.gpus))
    spec = _spec(service, WORKER, replicas, template) | settings
    return child(service, workers_kind(service), name, WORKER, spec=spec)


def _rollout(strategy: Manifest) -> Manifest:
    # Not paused is the default, spelt out so that a pause by hand is undone: it would hold back every change.
    return {"strategy": strategy, "paused": False}


def _spec(service: DataService, component: str, replicas: int, template: Manifest) -> Manifest:
    return {
        "replicas": replicas,
        "selector": {"matchLabels": selector(service, component)},
        "revisionHistoryLimit": 2,
        # The stamp tells the pods of this template from those of earlier ones.
        "template": stamped(merge(template, {"metadata": {"labels": labels(service, component)}})),
    }
