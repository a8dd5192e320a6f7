"""One pass over a TPUJob.

A pass acts only on the status that it has read, never on the one that it is about to write. So nothing that
a decision rests on is destroyed before the decision is stored, wherever the operator may die.
"""

import asyncio
from collections.abc import Iterable
from datetime import datetime
from http import HTTPStatus

from feedline_operator.api.kinds import DATA_SERVICE, EVENT, JOB, POD, SERVICE, TPU_JOB, Kind, Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.api.tpujob_status import FINAL_STATES, JobProgress, Launch
from feedline_operator.children import BlockedError, Children
from feedline_operator.config import OperatorConfig
from feedline_operator.kube.client import ApiError, Client, key_of
from feedline_operator.objects.conditions import Problem
from feedline_operator.objects.diagnosis import is_finished
from feedline_operator.objects.metadata import is_owned_by, is_terminating, name_of
from feedline_operator.reconciler import Input, Outcome
from feedline_operator.tpujob.attempt import assess, current_jobs, unwitnessed_jobs
from feedline_operator.tpujob.blame import ran_undisturbed
from feedline_operator.tpujob.hosts import coordinator_name, data_service_key, spec_digest
from feedline_operator.tpujob.job import build_jobs
from feedline_operator.tpujob.limits import problem_with
from feedline_operator.tpujob.loose import map_at
from feedline_operator.tpujob.orders import Order, assign_ranks, close_job, stop_pods
from feedline_operator.tpujob.roster import hosts_of
from feedline_operator.tpujob.service import build_service
from feedline_operator.tpujob.status import Observed, decide
from feedline_operator.tpujob.timing import has_expired, is_backing_off, is_overdue, seconds_to_next_alarm
from feedline_operator.tpujob.waiting import missing_data_service

_CONCURRENT_ORDERS = 16


class TPUJobReconciler:
    resource_type = TPUJob
    # Jobs are read before their pods, as `hosts_of` requires.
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
        children = await Children.read(self._client, job, self.child_kinds)
        if job.status.state in FINAL_STATES:
            await self._clean_up(job, children, now)
            status = job.status.model_copy(update={"observed_generation": job.metadata.generation})
            return Outcome(status, again_after=seconds_to_next_alarm(job, status, now))
        if job.status.launch:
            return decide(job, await self._watch_over(job, job.status.launch, children, now), now)
        try:
            launched, obstacle = await self._prepare(job, children, now), None
        except BlockedError as error:
            launched, obstacle = None, error.problem
        return decide(job, Observed(pods=children.all(POD), launched=launched, obstacle=obstacle), now)

    async def _prepare(self, job: TPUJob, children: Children, now: datetime) -> Launch | None:
        """Between attempts: ends the last one, and starts the next when its time has come."""
        if job.spec.suspend:
            await children.prune(JOB, keep=())
            return None
        current = current_jobs(job, children.all(JOB))
        # The old Jobs go at the last moment, since their pods hold the logs.
        await self._halt([each for each in children.all(JOB) if name_of(each) not in current], children)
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
        if is_leaving or any(_is_in_the_way(pod, current.values()) for pod in children.all(POD)):
            return None
        wanted = build_jobs(job, self._config, map_at(data_service, "spec", "tls").get("secretName"))
        for manifest in wanted:
            if name_of(manifest) not in current:
                await children.apply(JOB, manifest)
        progress = [JobProgress(name=name_of(each), pods=each["spec"]["completions"]) for each in wanted]
        return Launch(time=now, spec_digest=spec_digest(job), jobs=progress)

    async def _watch_over(self, job: TPUJob, launch: Launch, children: Children, now: datetime) -> Observed:
        obstacle = None
        try:
            # A Job that has lost its labels must not be taken for deleted.
            for progress in launch.jobs:
                await children.find(JOB, progress.name)
            await children.apply(SERVICE, build_service(job))
        except BlockedError as error:
            obstacle = error.problem
        jobs, pods = {name_of(each): each for each in children.all(JOB)}, children.all(POD)
        undisturbed = [
            name_of(each)
            for each in unwitnessed_jobs(launch, jobs, pods)
            if await self._ran_undisturbed(each)
        ]
        attempt = assess(launch, job.status.attempt, jobs, pods, undisturbed, now)
        try:
            await self._give(stop_pods(attempt.hosts) if launch.stop_time else assign_ranks(attempt.hosts))
        except BlockedError as error:
            obstacle = error.problem

        is_waiting = not all(host.has_started for host in attempt.hosts)
        short_of_pods = next((host.batch_job for host in attempt.hosts if not host.had_pod), None)
        return Observed(
            pods=pods,
            attempt=attempt,
            data_service=await self._data_service(job) if is_waiting else None,
            obstacle=obstacle,
            refusal=await self._last_refusal(short_of_pods) if short_of_pods else None,
        )

    async def _clean_up(self, job: TPUJob, children: Children, now: datetime) -> None:
        if has_expired(job, now):
            await self._client.delete(TPU_JOB, {"metadata": job.metadata.to_manifest()})
            return
        if job.status.state == "Succeeded" and children.get(JOB, coordinator_name(job)):
            # TensorFlow's servers never exit, and stopping them would leave a failed Job to a job well done.
            await children.prune(JOB, keep={coordinator_name(job)})
        await self._halt(children.all(JOB), children)

    async def _halt(self, batch_jobs: list[Manifest], children: Children) -> None:
        rosters = [(each, hosts_of(each, children.all(POD))) for each in batch_jobs]
        await self._give(
            order for each, hosts in rosters for order in (*stop_pods(hosts), *close_job(each, hosts))
        )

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

    async def _ran_undisturbed(self, batch_job: Manifest) -> bool:
        trainer = batch_job["spec"]["template"]["spec"]["containers"][0]["name"]
        fields = f"reason=Killing,involvedObject.fieldPath=spec.containers{{{trainer}}}"
        killings = await self._client.find(EVENT, batch_job["metadata"]["namespace"], fields=fields)
        return ran_undisturbed(batch_job, await self._events(batch_job, "Completed"), killings)

    async def _last_refusal(self, batch_job: Manifest) -> str | None:
        """A Job reports a quota or an admission policy only in its events."""
        events = await self._events(batch_job, "FailedCreate")
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return latest["message"] if latest else None

    async def _events(self, batch_job: Manifest, reason: str) -> list[Manifest]:
        metadata = batch_job["metadata"]
        fields = f"involvedObject.uid={metadata['uid']},reason={reason}"
        return await self._client.find(EVENT, metadata["namespace"], fields=fields)


def _is_in_the_way(pod: Manifest, current: Iterable[Manifest]) -> bool:
    """New hosts must not meet old ones. Only a finished orphan, which nothing will delete, may stay."""
    if any(is_owned_by(pod, each["metadata"]["uid"]) for each in current):
        return False
    return bool(pod["metadata"].get("ownerReferences")) or not is_finished(pod)
