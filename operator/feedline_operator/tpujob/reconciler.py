"""One pass over a TPUJob.

A pass acts only on the status that it has read, never on the one that it is about to write. So nothing that
a decision rests on is destroyed before the decision is stored, wherever the operator may die.
"""

import asyncio
from collections.abc import Container, Iterable
from dataclasses import replace
from datetime import datetime
from http import HTTPStatus

from feedline_operator.api.kinds import DATA_SERVICE, EVENT, JOB, POD, SERVICE, TPU_JOB, Kind, Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.api.tpujob_status import FINAL_STATES, JobProgress, Launch
from feedline_operator.children import BlockedError, Children
from feedline_operator.config import OperatorConfig
from feedline_operator.kube.client import ApiError, Client
from feedline_operator.kube.events import events_about
from feedline_operator.kube.mirror import children_selector
from feedline_operator.objects.conditions import Finding, Problem
from feedline_operator.objects.diagnosis import diagnose_creation, is_being_created, is_finished, latest_event
from feedline_operator.objects.loose import map_at
from feedline_operator.objects.merge import merge
from feedline_operator.objects.metadata import is_terminating, key_of, name_of
from feedline_operator.reconciler import Input, Outcome
from feedline_operator.tpujob.attempt import Attempt, assess, current_jobs
from feedline_operator.tpujob.ending import confirm
from feedline_operator.tpujob.hosts import coordinator_name, data_service_key, spec_digest
from feedline_operator.tpujob.job import build_jobs, trainer_name
from feedline_operator.tpujob.limits import problem_with
from feedline_operator.tpujob.orders import Order, close_job, release_pods, stop_orphans, stop_pods
from feedline_operator.tpujob.pods import Pods, trimmed
from feedline_operator.tpujob.roster import Host, hosts_of, hosts_of_deleted
from feedline_operator.tpujob.service import build_service
from feedline_operator.tpujob.status import Observed, decide
from feedline_operator.tpujob.timing import has_expired, is_backing_off, is_overdue, seconds_to_next_alarm
from feedline_operator.tpujob.waiting import missing_data_service

_CONCURRENT_ORDERS = 16


class TPUJobReconciler:
    resource_type = TPUJob
    child_kinds: tuple[Kind, ...] = (JOB, POD, SERVICE)
    input_kinds: tuple[Kind, ...] = (DATA_SERVICE,)

    def __init__(self, client: Client, config: OperatorConfig) -> None:
        self._client = client
        self._config = config

    def inputs(self, job: TPUJob) -> set[Input]:
        data_service = data_service_key(job)
        is_waiting = job.status.state not in ("Running", *FINAL_STATES)
        return {(DATA_SERVICE, data_service)} if data_service and is_waiting else set()

    async def reconcile(self, job: TPUJob, now: datetime) -> Outcome:
        children = await Children.read(self._client, job, (JOB, SERVICE))
        obstacle = await self._recover(job, children)
        pods = await read_pods(self._client, job)  # after the Jobs, as `hosts_of` requires
        if job.status.state in FINAL_STATES:
            return await self._clean_up(job, children, pods, now)
        if job.status.launch:
            observed = await self._watch_over(job, job.status.launch, children, pods, now)
            return decide(job, replace(observed, obstacle=observed.obstacle or obstacle), now)
        try:
            launched = await self._prepare(job, children, pods, now)
        except BlockedError as error:
            launched, obstacle = None, error.problem
        return decide(job, Observed(pods=pods.all, launched=launched, obstacle=obstacle), now)

    async def _recover(self, job: TPUJob, children: Children) -> Finding | None:
        """Finds the Jobs of an attempt under way that have lost their labels, and keeps its Service."""
        if job.status.launch is None:
            return None
        try:
            for progress in job.status.launch.jobs:
                await children.find(JOB, progress.name)
            await children.apply(SERVICE, build_service(job))
        except BlockedError as error:
            return error.problem
        return None

    async def _prepare(self, job: TPUJob, children: Children, pods: Pods, now: datetime) -> Launch | None:
        """Between attempts: ends the last one, and starts the next when its time has come."""
        if job.spec.suspend:
            await children.prune(JOB, keep=())
            await self._halt([], pods)
            return None
        current = current_jobs(job, children.all(JOB))
        # The old Jobs go at the last moment, since their pods hold the logs.
        await self._halt([each for each in children.all(JOB) if name_of(each) not in current], pods)
        if is_backing_off(job, now) or is_overdue(job, now):
            return None
        if problem := problem_with(job):
            raise BlockedError(problem)
        data_service = await self._data_service(job)
        if job.spec.data_service and data_service is None:
            raise BlockedError(missing_data_service(job))

        # The Service comes first: a host that looks a peer up too early may cache the miss.
        await children.apply(SERVICE, build_service(job))
        is_leaving = any(map(is_terminating, children.all(JOB))) or len(children.all(JOB)) > len(current)
        await children.prune(JOB, keep=current)
        owners = {each["metadata"]["uid"] for each in current.values()}
        if is_leaving or any(_is_in_the_way(pod, owners) for pod in pods.all):
            return None
        wanted = build_jobs(job, self._config, map_at(data_service, "spec", "tls").get("secretName"))
        for manifest in wanted:
            if name_of(manifest) not in current:
                await children.apply(JOB, manifest)
        progress = [JobProgress(name=name_of(each), pods=each["spec"]["completions"]) for each in wanted]
        return Launch(time=now, spec_digest=spec_digest(job), jobs=progress)

    async def _watch_over(
        self, job: TPUJob, launch: Launch, children: Children, pods: Pods, now: datetime
    ) -> Observed:
        rosters = {each.name: await self._roster(job, launch, each, children, pods) for each in launch.jobs}
        attempt = assess(launch, job.status.attempt, rosters, now)
        if attempt.is_done:
            attempt = await self._confirm(job, attempt, now)
        obstacle = None
        try:
            if launch.stop_time:
                await self._give(stop_pods(attempt.hosts))
            elif not (attempt.disruption or job.spec.suspend):
                await self._give(release_pods(attempt.hosts))
        except BlockedError as error:
            obstacle = error.problem

        is_waiting = not all(host.has_started for host in attempt.hosts)
        return Observed(
            pods=pods.all,
            attempt=attempt,
            data_service=await self._data_service(job) if is_waiting else None,
            obstacle=obstacle,
            reported=await self._reported_problem(attempt.hosts),
        )

    async def _roster(
        self, job: TPUJob, launch: Launch, record: JobProgress, children: Children, pods: Pods
    ) -> list[Host]:
        coordinator = coordinator_name(job)
        are_servers = record.name != coordinator and launch.jobs[-1].name == coordinator
        if batch_job := children.get(JOB, record.name):
            hosts = hosts_of(batch_job, pods, are_servers=are_servers)
            if not any(host.had_pod and not (host.pod or host.counted_as) for host in hosts):
                return hosts
            # A pod may have finished, been counted and gone between our two reads.
            if later := await self._client.get(JOB, key_of(batch_job)):
                completed = {"completedIndexes": map_at(later, "status").get("completedIndexes")}
                return hosts_of(merge(batch_job, {"status": completed}), pods, are_servers=are_servers)
        return hosts_of_deleted(record, job.status.attempt, trainer_name(job), pods, are_servers=are_servers)

    async def _confirm(self, job: TPUJob, attempt: Attempt, now: datetime) -> Attempt:
        fields = f"reason=Killing,involvedObject.fieldPath=spec.containers{{{attempt.hosts[0].trainer}}}"
        killings = await self._client.find(EVENT, job.metadata.namespace, fields=fields)
        unseen = {
            name_of(host.batch_job): host.batch_job for host in attempt.unseen if not host.has_lost_its_job
        }
        announced = {
            name
            for name, each in unseen.items()
            if await events_about(self._client, each, "reason=Completed")
        }
        return confirm(attempt, job.status.attempt, killings, announced, now)

    async def _clean_up(self, job: TPUJob, children: Children, pods: Pods, now: datetime) -> Outcome:
        status = job.status.model_copy(update={"observed_generation": job.metadata.generation})
        if has_expired(job, now):
            await self._client.delete(TPU_JOB, {"metadata": job.metadata.to_manifest()})
            return Outcome(job.status)
        if job.status.state == "Succeeded" and children.get(JOB, coordinator_name(job)):
            # TensorFlow's servers never exit, and stopping them would leave a failed Job to a job well done.
            await children.prune(JOB, keep={coordinator_name(job)})
        try:
            await self._halt(children.all(JOB), pods)
        except BlockedError:
            # A job that has ended must give up its chips, even at the price of its logs.
            await children.prune(JOB, keep=())
        return Outcome(status, again_after=seconds_to_next_alarm(job, status, now))

    async def _halt(self, batch_jobs: list[Manifest], pods: Pods) -> None:
        orders = list(stop_orphans(pods.orphans))
        for batch_job in batch_jobs:
            hosts = hosts_of(batch_job, pods)
            orders += [*stop_pods(hosts), *close_job(batch_job, hosts)]
        await self._give(orders)

    async def _give(self, orders: Iterable[Order]) -> None:
        turns = asyncio.Semaphore(_CONCURRENT_ORDERS)

        async def give(kind: Kind, target: Manifest, changes: Manifest) -> None:
            # The uid keeps the patch from a later object of the same name.
            metadata = changes.get("metadata", {}) | {"uid": target["metadata"]["uid"]}
            try:
                async with turns:
                    await self._client.patch(kind, key_of(target), changes | {"metadata": metadata})
            except ApiError as error:
                if error.is_transient:
                    raise
                if error.status != HTTPStatus.NOT_FOUND:
                    message = f"A change to {kind.name} {name_of(target)} was rejected: {error}"
                    raise BlockedError(Problem("Rejected", message)) from error

        for result in await asyncio.gather(*(give(*order) for order in orders), return_exceptions=True):
            if result is not None:
                raise result

    async def _data_service(self, job: TPUJob) -> Manifest | None:
        key = data_service_key(job)
        return await self._client.get(DATA_SERVICE, key) if key else None

    async def _reported_problem(self, hosts: list[Host]) -> Problem | None:
        """A Job tells of a quota or an admission policy only in events, and so does a kubelet of a volume."""
        if batch_job := next((host.batch_job for host in hosts if not host.had_pod), None):
            refusal = latest_event(await events_about(self._client, batch_job, "reason=FailedCreate"))
            return Problem("PodsRefused", refusal["message"]) if refusal else None
        if pod := next((host.pod for host in hosts if host.pod and is_being_created(host.pod)), None):
            return diagnose_creation(pod, await events_about(self._client, pod, "type=Warning"))
        return None


async def read_pods(client: Client, job: TPUJob) -> Pods:
    """Only one page of whole pods is in memory at a time."""
    selector = children_selector(job.OWNER_LABEL, job.metadata.name)
    pages = client.pages(POD, job.metadata.namespace, labels=selector)
    return Pods([trimmed(pod) async for page in pages for pod in page["items"]])


def _is_in_the_way(pod: Manifest, current_uids: Container[str]) -> bool:
    """New hosts must not meet old ones. Only a finished orphan, which nothing will delete, may stay."""
    owners = pod["metadata"].get("ownerReferences")
    return not any(each["uid"] in current_uids for each in owners) if owners else not is_finished(pod)
