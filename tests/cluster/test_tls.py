"""Mutual TLS from a Secret, between a DataService and the TPUJob that names it."""

import pytest
import trustme

from tests.cluster.kubectl import PATIENCE, CommandError, eventually, run
from tests.cluster.manifests import PROGRAMS, code, data_service, dispatcher_of, secret, tpu_job, workers_of
from tests.cluster.readers import running, start_reader_pod
from tests.support.certificates import issue, mount
from tests.support.servers import FEEDLINE

pytestmark = pytest.mark.cluster

TRAINER = "feedline.dev/tpu-job=job"
COMPARE = (PROGRAMS / "compare.py").read_text()
IDENTICAL = "is identical"


def idle_job():
    """One host that waits to be told what to run, among the test's pipelines."""
    job = tpu_job("import time; time.sleep(3600)", topology="1x1", dataService="data")
    pod = job["spec"]["template"]["spec"]
    pod["containers"][0]["volumeMounts"] = [{"name": "code", "mountPath": "/app"}]
    pod["volumes"] = [{"name": "code", "configMap": {"name": "code"}}]
    return job


def wait_for_certificate(kube, pod, files):
    # The kubelet refreshes a pod's volumes once a minute, or when the pod changes.
    def has_it():
        kube("annotate", "--overwrite", pod, f"nudge={next(nudges)}")
        return (
            kube("exec", pod, "--", "sh", "-c", "cat $FEEDLINE_TLS_DIR/tls.crt") == files["tls.crt"].decode()
        )

    nudges = iter(range(10**6))
    eventually(has_it, f"the new certificate in {pod}")


@pytest.mark.timeout(600)
def test_a_linked_job_reads_through_a_rotation_and_strangers_are_refused(kube, tmp_path):
    host = f"data.{kube.namespace}.svc"
    old, new = issue(trustme.CA(), host), issue(trustme.CA(), host)
    kube.apply(secret("tls", old), code(), data_service(tls={"secretName": "tls"}), idle_job())
    start_reader_pod(kube)
    kube.wait_ready("data")
    (trainer,) = eventually(lambda: kube.names("pods", TRAINER), "the trainer")
    kube("wait", trainer, "--for=condition=Ready", f"--timeout={PATIENCE}s")
    (dispatcher,), (worker,) = kube.names("pods", dispatcher_of()), kube.names("pods", workers_of())

    with running(kube, trainer, COMPARE) as reader:
        reader.expect(IDENTICAL)
        eventually(lambda: kube.get("dataservice/data")["status"].get("readers") == 1, "the reader to show")

        with pytest.raises(CommandError, match="the server requires mutual TLS"):
            kube("exec", "reader", "--", "python", "-c", "import feedline as fl; len(fl.Loader('train'))")
        eventually(lambda: "it speaks plaintext" in kube("logs", dispatcher), "the dispatcher to say why")

        # A new authority too, so that a pod which kept its old files could not reach the next worker.
        kube.apply(secret("tls", new))
        for pod in (dispatcher, trainer):
            wait_for_certificate(kube, pod, new)
        kube("delete", worker)
        kube.wait_ready("data")
        reader.expect_afresh(IDENTICAL)

        with kube.port_forward("svc/data-profiler", 5050) as address:
            capture = (*FEEDLINE, "profile", address, "--seconds=0.2", f"--logdir={tmp_path}")
            run(*capture, f"--tls-dir={mount(tmp_path / 'new', new)}")
            with pytest.raises(CommandError, match="no authority in our ca"):
                run(*capture, f"--tls-dir={mount(tmp_path / 'old', old)}")
        eventually(
            lambda: "it refuses our certificate" in kube("logs", dispatcher), "the dispatcher to say why"
        )
        reader.finish()

    assert len(list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))) == 1
    assert kube.get(dispatcher)["status"]["containerStatuses"][0]["restartCount"] == 0
