"""One pass over a DataService."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

from feedline_operator.api.dataservice import DataService, Defaults
from feedline_operator.api.kinds import (
    CONFIG_MAP,
    DEPLOYMENT,
    NETWORK_POLICY,
    POD,
    REPLICA_SET,
    SERVICE,
    STATEFUL_SET,
    VOLUME_CLAIM,
    Key,
    Kind,
    Manifest,
)
from feedline_operator.children import BlockedError, Children
from feedline_operator.config import OperatorConfig
from feedline_operator.dataservice import names, rollout
from feedline_operator.dataservice.code import build_code_copy
from feedline_operator.dataservice.defaults import choose_defaults
from feedline_operator.dataservice.network_policy import build_network_policy
from feedline_operator.dataservice.polling import Dispatchers
from feedline_operator.dataservice.services import build_services
from feedline_operator.dataservice.status import Observed, Workload, decide
from feedline_operator.dataservice.tensorflow import build_journal
from feedline_operator.dataservice.tracking import Reading
from feedline_operator.dataservice.workloads import build_dispatcher, build_workers, workers_kind
from feedline_operator.kube.client import Client
from feedline_operator.kube.events import events_about
from feedline_operator.objects.conditions import Problem
from feedline_operator.objects.diagnosis import (
    diagnose,
    diagnose_creation,
    diagnose_readiness,
    is_being_created,
    latest_event,
    unready_since,
)
from feedline_operator.objects.metadata import name_of, selector_text
from feedline_operator.reconciler import Input, Outcome

_COMMON_KINDS = (DEPLOYMENT, NETWORK_POLICY, POD, SERVICE)
_ENGINE_KINDS = {"native": (CONFIG_MAP,), "tensorflow": (STATEFUL_SET, VOLUME_CLAIM)}


class DataServiceReconciler:
    resource_type = DataService
    child_kinds: tuple[Kind, ...] = (*_COMMON_KINDS, *_ENGINE_KINDS["native"], *_ENGINE_KINDS["tensorflow"])
    input_kinds: tuple[Kind, ...] = (CONFIG_MAP,)

    def __init__(self, client: Client, config: OperatorConfig) -> None:
        self._client = client
        self._config = config
        self._dispatchers = Dispatchers()

    def inputs(self, service: DataService) -> set[Input]:
        source = _code_source(service)
        return {(CONFIG_MAP, source)} if source else set()

    async def poll(self, wake: Callable[[Key], None]) -> None:
        await self._dispatchers.poll(wake)

    def forget(self, key: Key) -> None:
        self._dispatchers.forget(key)

    async def reconcile(self, service: DataService, now: datetime) -> Outcome:
        kinds = (*_COMMON_KINDS, *_ENGINE_KINDS[service.spec.engine])
        children = await Children.read(self._client, service, kinds)
        defaults = choose_defaults(service, self._config)
        reading = self._follow(service, children)
        obstacle = None
        try:
            await self._converge(service, children, defaults, reading.size)
        except BlockedError as error:
            obstacle = error.problem
            # Workers that exist have all that they need, their own copy of the code included. So can more.
            with suppress(BlockedError):  # the first obstacle is the one to report
                await children.scale(workers_kind(service), names.workers_name(service), reading.size)
        observed = Observed(
            dispatcher=await self._examine(_dispatcher(service, children), children.all(POD), now),
            workers=await self._examine(_workers(service, children), children.all(POD), now),
            reading=reading,
            defaults=defaults,
            obstacle=obstacle,
        )
        return decide(service, observed, now)

    def _follow(self, service: DataService, children: Children) -> Reading:
        # TensorFlow's dispatcher has no figures.
        dispatcher = _dispatcher(service, children) if service.spec.engine == "native" else None
        host = rollout.serving_host(dispatcher, children.all(POD))
        # A pool that slept now would wake with the new version alone, which may be broken.
        keep_one = rollout.has_old_pods(_workers(service, children))
        return self._dispatchers.follow(service, host, keep_one=keep_one)

    async def _converge(
        self, service: DataService, children: Children, defaults: Defaults, size: int
    ) -> None:
        # First, so that no pod is ever open to those whom it keeps out.
        await _keep_only(children, NETWORK_POLICY, [build_network_policy(service, self._config.namespace)])
        await _keep_only(children, SERVICE, build_services(service))
        if service.spec.engine == "tensorflow":
            await _keep_only(children, VOLUME_CLAIM, [build_journal(service)])
        await children.apply(DEPLOYMENT, build_dispatcher(service, defaults))
        code_copy = await self._copy_code(service, children)
        await children.apply(workers_kind(service), build_workers(service, defaults, size, code_copy))
        # Until the rollout ends, older workers may be started again and need their own copies.
        if service.spec.engine == "native" and rollout.is_rolled_out(_workers(service, children)):
            await children.prune(CONFIG_MAP, keep=[code_copy] if code_copy else [])

    async def _copy_code(self, service: DataService, children: Children) -> str | None:
        key = _code_source(service)
        if key is None:
            return None
        source = await self._client.get(CONFIG_MAP, key)
        if source is None:
            raise BlockedError(Problem("CodeNotFound", f"ConfigMap {key.name} does not exist"))
        copy = build_code_copy(service, source)
        await children.apply(CONFIG_MAP, copy)
        return name_of(copy)

    async def _examine(self, workload: Manifest | None, pods: list[Manifest], now: datetime) -> Workload:
        """Looks past the pods, at ReplicaSets and events, only when something points there."""
        if workload is None or rollout.is_rolled_out(workload):
            return Workload(workload)
        pods = rollout.current_pods(workload, pods)
        if problem := diagnose(pods):
            return Workload(workload, problem)
        if rollout.may_be_refused(workload):
            return await self._examine_refusal(workload)
        if pod := min(filter(is_being_created, pods), key=name_of, default=None):
            problem = diagnose_creation(pod, await events_about(self._client, pod))
            return Workload(workload, problem, unexplained=problem is None)
        if unready := sorted(filter(unready_since, pods), key=name_of):
            problem = next(filter(None, (diagnose_readiness(pod, now) for pod in unready)), None)
            return Workload(workload, problem, unexplained=problem is None)
        return Workload(workload)

    async def _examine_refusal(self, workload: Manifest) -> Workload:
        if workload["kind"] == STATEFUL_SET.name:
            # It has no conditions, and its latest event may still be about an earlier template.
            event = latest_event(await events_about(self._client, workload))
            refused = event and event["reason"] == "FailedCreate"
            problem = Problem("PodsRefused", event["message"]) if event and refused else None
            return Workload(workload, problem, unexplained=True)
        labels = selector_text(workload["spec"]["selector"]["matchLabels"])
        replica_sets = await self._client.find(REPLICA_SET, workload["metadata"]["namespace"], labels=labels)
        problem = rollout.refusal_of(workload, replica_sets)
        return Workload(workload, problem, unexplained=problem is None)


async def _keep_only(children: Children, kind: Kind, wanted: Iterable[Manifest | None]) -> None:
    manifests = [each for each in wanted if each]
    await children.prune(kind, keep=[name_of(each) for each in manifests])
    for manifest in manifests:
        await children.apply(kind, manifest)


def _dispatcher(service: DataService, children: Children) -> Manifest | None:
    return children.get(DEPLOYMENT, names.dispatcher_name(service))


def _workers(service: DataService, children: Children) -> Manifest | None:
    return children.get(workers_kind(service), names.workers_name(service))


def _code_source(service: DataService) -> Key | None:
    code = service.spec.code
    return Key(service.metadata.namespace, code.config_map_name) if code else None
