"""One pass over a TPUJob."""

from datetime import datetime

from feedline_operator.api.kinds import DATA_SERVICE, EVENT, JOB, POD, SERVICE, Kind, Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.children import BlockedError, Children
from feedline_operator.kube.client import Client
from feedline_operator.objects.conditions import Problem
from feedline_operator.objects.diagnosis import is_finished
from feedline_operator.reconciler import Input, Outcome
from feedline_operator.tpujob.hosts import data_service_key, slice_name
from feedline_operator.tpujob.job import build_job
from feedline_operator.tpujob.service import build_service
from feedline_operator.tpujob.status import FINAL_STATES, Observed, decide, lacks_pods


class TPUJobReconciler:
    resource_type = TPUJob
    # The Job is read before its pods, so that the pods are recent enough to explain its failure.
    child_kinds: tuple[Kind, ...] = (JOB, POD, SERVICE)
    input_kinds: tuple[Kind, ...] = (DATA_SERVICE,)

    def __init__(self, client: Client) -> None:
        self._client = client

    def inputs(self, job: TPUJob) -> set[Input]:
        data_service = data_service_key(job)
        return {(DATA_SERVICE, data_service)} if data_service else set()

    async def reconcile(self, job: TPUJob, now: datetime) -> Outcome:
        if job.status.state in FINAL_STATES:
            return Outcome(job.status)
        children = await Children.read(self._client, job, self.child_kinds)
        obstacle = None
        try:
            await self._converge(job, children)
        except BlockedError as error:
            obstacle = error.problem
        batch_job, pods = children.get(JOB, slice_name(job)), children.all(POD)
        refusal = await self._last_refusal(batch_job) if batch_job and lacks_pods(batch_job, pods) else None
        return decide(job, Observed(batch_job=batch_job, pods=pods, obstacle=obstacle, refusal=refusal), now)

    async def _converge(self, job: TPUJob, children: Children) -> None:
        # Before anything can be blocked, so that a Job without its labels is not taken for deleted.
        batch_job = await children.find(JOB, slice_name(job))
        # The Service comes first: a host that looks a peer up too early may cache the miss.
        await children.apply(SERVICE, build_service(job))
        # A Job's template cannot change, and a Job that is gone may have finished the training.
        if batch_job or job.status.job_uid:
            return
        # New hosts must not meet those of an earlier job of this name.
        if not all(map(is_finished, children.all(POD))):
            return
        data_service = data_service_key(job)
        if data_service and await self._client.get(DATA_SERVICE, data_service) is None:
            raise BlockedError(
                Problem("DataServiceNotFound", f"DataService {data_service.name} does not exist")
            )
        await children.apply(JOB, build_job(job))

    async def _last_refusal(self, batch_job: Manifest) -> str | None:
        """A Job reports a quota or an admission policy only in its events."""
        metadata = batch_job["metadata"]
        fields = f"involvedObject.uid={metadata['uid']},reason=FailedCreate"
        events = await self._client.find(EVENT, metadata["namespace"], fields=fields)
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return latest["message"] if latest else None
