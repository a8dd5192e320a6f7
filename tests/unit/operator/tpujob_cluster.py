"""Just enough of an API server, a Job controller and a kubelet, in memory, to put events in any order."""

import asyncio
import itertools
import pickle
from datetime import timedelta

from feedline_operator.api.kinds import DATA_SERVICE, EVENT, JOB, POD, SERVICE, TPU_JOB
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.objects.merge import merge
from feedline_operator.tpujob.indexes import format_indexes, parse_indexes
from feedline_operator.tpujob.reconciler import TPUJobReconciler
from tests.unit.operator.resources import CONFIG, NOW, tpu_job

INDEX = "batch.kubernetes.io/job-completion-index"


def copy(value):
    """Several times as fast as `deepcopy`."""
    return pickle.loads(pickle.dumps(value))


class KilledError(Exception):
    """The operator died before this write."""


class Cluster:
    def __init__(self, **spec):
        self.job = tpu_job("j", **{"backoffSeconds": 0} | spec)
        self.now = NOW
        self.objects = {kind: {} for kind in (DATA_SERVICE, EVENT, JOB, POD, SERVICE)}
        self.pods, self.jobs = self.objects[POD], self.objects[JOB]
        self.writes = 0
        self.die_at = None
        self.expired = False
        self.silent = set()
        """The hosts whose kubelet does nothing."""
        self.on_sigterm = 143
        self.before_pods_are_read = lambda: None
        self._uids = (f"uid-{number}" for number in itertools.count())

    # The operator's client.

    async def find(self, kind, namespace, labels="", fields=""):
        found = self.objects[kind].values()
        return copy([each for each in found if kind != EVENT or each["selectedBy"] in fields])

    async def pages(self, kind, namespace, labels):
        self.before_pods_are_read()
        yield {"items": await self.find(kind, namespace)}

    async def get(self, kind, key):
        return copy(self.objects[kind].get(key.name))

    async def apply(self, kind, manifest):
        self._write()
        if kind == JOB:
            attempt = manifest["metadata"]["labels"]["feedline.dev/attempt"]
            assert all(
                each["metadata"]["labels"]["feedline.dev/attempt"] == attempt for each in self.pods.values()
            )
        metadata = {"uid": next(self._uids), "creationTimestamp": self.stamp}
        self.objects[kind][manifest["metadata"]["name"]] = stored = merge(manifest, {"metadata": metadata})
        return copy(stored)

    async def patch(self, kind, key, changes):
        self._write()
        self.objects[kind][key.name] = merge(self.objects[kind][key.name], changes)

    async def delete(self, kind, manifest):
        self._write()
        if kind == TPU_JOB:
            self.expired = True
        else:
            del self.objects[kind][manifest["metadata"]["name"]]

    def _write(self):
        self.writes += 1
        if self.writes == self.die_at:
            raise KilledError

    # What a test does.

    @property
    def stamp(self):
        return f"{self.now:%Y-%m-%dT%H:%M:%SZ}"

    @property
    def summary(self):
        status = self.job.status
        return status.state, status.attempt, status.restarts, status.disruptions

    @property
    def why(self):
        return self.job.status.conditions[0]

    def edit(self, **spec):
        manifest = self.job.to_manifest()
        self.job = TPUJob.model_validate(manifest | {"spec": manifest["spec"] | spec})

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def pod(self, host):
        return self.pods[f"j-{host}-abcde"]

    def exit(self, host, code, message="", **status):
        pod = self.pod(host)
        ended = {"exitCode": code, "message": message, "finishedAt": self.stamp}
        containers = [{"name": "trainer", "state": {"terminated": ended}}]
        conditions = [each for each in pod["status"].get("conditions", ()) if each["type"] != "Ready"]
        phase = "Failed" if code else "Succeeded"
        pod["status"] = {"phase": phase, "containerStatuses": containers, "conditions": conditions} | status

    def delete_pod(self, host, reason=None):
        self.pod(host)["metadata"]["deletionTimestamp"] = self.stamp
        if reason:
            condition = {
                "type": "DisruptionTarget",
                "status": "True",
                "reason": reason,
                "lastTransitionTime": self.stamp,
            }
            self.pod(host)["status"].setdefault("conditions", []).append(condition)

    def announce_killing(self, host):
        self.objects[EVENT][next(self._uids)] = {
            "selectedBy": "reason=Killing",
            "involvedObject": {"name": f"j-{host}-abcde"},
            "firstTimestamp": self.stamp,
        }

    def reconcile(self):
        try:
            self.outcome = asyncio.run(TPUJobReconciler(self, CONFIG).reconcile(self.job, self.now))
            if self.outcome.status != self.job.status:
                self._write()
                stored = self.job.to_manifest() | {"status": self.outcome.status.to_manifest()}
                self.job = TPUJob.model_validate(stored)
        except KilledError:
            pass

    def settle(self, operator=True):
        """Lets everybody act until nobody has anything left to do."""
        for _ in range(50):
            before = copy((self.objects, self.writes))
            if operator and not self.expired:
                self.reconcile()
            self._run_kubelets()
            self._run_jobs()
            if before == (self.objects, self.writes):
                return self.summary
        raise AssertionError("the cluster does not come to rest")

    # Kubernetes.

    def _run_kubelets(self):
        for name, pod in list(self.pods.items()):
            host = name.removeprefix("j-").removesuffix("-abcde")
            uids = {each["metadata"]["uid"] for each in self.jobs.values()}
            if any(owner["uid"] not in uids for owner in pod["metadata"]["ownerReferences"]):
                self.delete_pod(host)
            is_deleted, phase = "deletionTimestamp" in pod["metadata"], pod["status"]["phase"]
            if host in self.silent or phase in ("Succeeded", "Failed"):
                continue
            if is_deleted:
                self.announce_killing(host)
                self.exit(host, self.on_sigterm)
            elif pod["spec"].get("activeDeadlineSeconds"):
                self.exit(host, self.on_sigterm, phase="Failed", reason="DeadlineExceeded")
            elif not pod["spec"].get("schedulingGates"):
                pod["spec"]["nodeName"] = "node"
                pod["status"] = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}

    def _run_jobs(self):
        """As slow as can be: it looks only when a deleted pod has already exited."""
        for name, job in self.jobs.items():
            status = job.setdefault("status", {"completedIndexes": "", "failedIndexes": ""})
            done, failed = parse_indexes(status["completedIndexes"]), parse_indexes(status["failedIndexes"])
            for index in set(range(job["spec"]["completions"])) - done - failed:
                if f"{name}-{index}-abcde" not in self.pods:
                    self.pods[f"{name}-{index}-abcde"] = self._new_pod(job, index)
                pod = self.pods[f"{name}-{index}-abcde"]
                {"Succeeded": done, "Failed": failed}.get(pod["status"]["phase"], set()).add(index)
            status |= {"completedIndexes": format_indexes(done), "failedIndexes": format_indexes(failed)}
            status["active"] = job["spec"]["completions"] - len(done | failed)
            if len(done) == job["spec"]["completions"] and "conditions" not in status:
                status["conditions"] = [{"type": "Complete", "status": "True"}]
                status["completionTime"] = self.stamp
                self.objects[EVENT][name] = {"selectedBy": f"{job['metadata']['uid']},reason=Completed"}
        for name, pod in list(self.pods.items()):
            if "deletionTimestamp" in pod["metadata"] and pod["status"]["phase"] in ("Succeeded", "Failed"):
                del self.pods[name]

    def _new_pod(self, job, index):
        metadata = {
            "name": f"{job['metadata']['name']}-{index}-abcde",
            "namespace": "ml",
            "uid": next(self._uids),
            "labels": {"batch.kubernetes.io/job-name": job["metadata"]["name"]},
            "annotations": {INDEX: str(index)},
            "ownerReferences": [{"uid": job["metadata"]["uid"]}],
        }
        return merge(job["spec"]["template"], {"metadata": metadata, "status": {"phase": "Pending"}})
