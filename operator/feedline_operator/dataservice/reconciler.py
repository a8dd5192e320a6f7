"""One pass over a DataService."""

from datetime import datetime

from feedline_operator.api.dataservice import DataService
from feedline_operator.api.kinds import CONFIG_MAP, DEPLOYMENT, POD, SERVICE, Key, Kind
from feedline_operator.children import BlockedError, Children
from feedline_operator.config import OperatorConfig
from feedline_operator.dataservice import names
from feedline_operator.dataservice.code import build_code_copy
from feedline_operator.dataservice.deployments import build_dispatcher, build_workers
from feedline_operator.dataservice.services import build_services
from feedline_operator.dataservice.status import Observed, decide, is_rolled_out
from feedline_operator.kube.client import Client
from feedline_operator.objects.conditions import Problem
from feedline_operator.objects.metadata import name_of
from feedline_operator.reconciler import Input, Outcome


class DataServiceReconciler:
    resource_type = DataService
    child_kinds: tuple[Kind, ...] = (CONFIG_MAP, DEPLOYMENT, POD, SERVICE)
    input_kinds: tuple[Kind, ...] = (CONFIG_MAP,)

    def __init__(self, client: Client, config: OperatorConfig) -> None:
        self._client = client
        self._config = config

    def inputs(self, service: DataService) -> set[Input]:
        source = _code_source(service)
        return {(CONFIG_MAP, source)} if source else set()

    async def reconcile(self, service: DataService, now: datetime) -> Outcome:
        children = await Children.read(self._client, service, self.child_kinds)
        obstacle = None
        try:
            await self._converge(service, children)
        except BlockedError as error:
            obstacle = error.problem
        observed = Observed(
            dispatcher=children.get(DEPLOYMENT, names.dispatcher_name(service)),
            workers=children.get(DEPLOYMENT, names.workers_name(service)),
            pods=children.all(POD),
            obstacle=obstacle,
        )
        return decide(service, observed, now)

    async def _converge(self, service: DataService, children: Children) -> None:
        services = build_services(service)
        await children.prune(SERVICE, keep=[name_of(each) for each in services])
        for manifest in services:
            await children.apply(SERVICE, manifest)
        await children.apply(DEPLOYMENT, build_dispatcher(service, self._config))

        code_copy = None
        if key := _code_source(service):
            source = await self._client.get(CONFIG_MAP, key)
            if source is None:
                # Workers that exist have their own copy of the code, and so can more of them.
                await children.scale(DEPLOYMENT, names.workers_name(service), service.spec.workers.replicas)
                raise BlockedError(Problem("CodeNotFound", f"ConfigMap {key.name} does not exist"))
            copy = build_code_copy(service, source)
            await children.apply(CONFIG_MAP, copy)
            code_copy = name_of(copy)
        await children.apply(DEPLOYMENT, build_workers(service, self._config, code_copy))

        # Until the rollout ends, older workers may be started again and need their own copies.
        if is_rolled_out(children.get(DEPLOYMENT, names.workers_name(service))):
            await children.prune(CONFIG_MAP, keep=[code_copy] if code_copy else [])


def _code_source(service: DataService) -> Key | None:
    code = service.spec.code
    return Key(service.metadata.namespace, code.config_map_name) if code else None
