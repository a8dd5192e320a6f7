"""When a pass creates the Job, against an API server in memory."""

import asyncio

import pytest

from feedline_operator.api.kinds import JOB, POD
from feedline_operator.tpujob.reconciler import TPUJobReconciler
from tests.unit.operator.resources import NOW, pod, tpu_job, with_status


class Api:
    def __init__(self, *pods):
        self.pods = list(pods)
        self.jobs_created = 0

    async def find(self, kind, namespace, **selectors):
        return self.pods if kind == POD else []

    async def get(self, kind, key):
        return None

    async def apply(self, kind, manifest):
        self.jobs_created += kind == JOB
        return manifest | {"metadata": manifest["metadata"] | {"uid": "new"}}


def reconcile(api, job):
    return asyncio.run(TPUJobReconciler(api).reconcile(job, NOW))


@pytest.mark.parametrize(("phase", "created"), [("Running", 0), ("Succeeded", 1), ("Failed", 1)])
def test_only_an_old_pod_that_still_runs_holds_the_job_back(phase, created):
    api = Api(pod(phase=phase))
    reconcile(api, tpu_job())
    assert api.jobs_created == created


def test_a_job_that_vanishes_is_not_created_again():
    api = Api()
    first = reconcile(api, tpu_job())
    second = reconcile(api, with_status(tpu_job(), first))
    assert (first.status.job_uid, second.status.state, api.jobs_created) == ("new", "Failed", 1)
