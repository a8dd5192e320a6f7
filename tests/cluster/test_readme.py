"""The README's section "On a cluster", as it is written."""

import shlex

import pytest

from tests.cluster.kubectl import eventually, run
from tests.cluster.manifests import reader_pod
from tests.support.readme import block, write_files

pytestmark = pytest.mark.cluster


def test_the_commands_start_a_service_that_the_unchanged_trainer_reads(kube, tmp_path):
    write_files(tmp_path, "pipelines.py", "train.py", "photos.yaml")
    bound_kubectl = f'kubectl() {{ command {shlex.join(kube.command())} "$@"; }}'
    run("bash", "-ec", f"{bound_kubectl}\ncd {shlex.quote(str(tmp_path))}\n{block('kubectl create')}")
    assert kube.get("dataservice/photos")["status"]["readyWorkers"] == 2

    kube("create", "configmap", "trainer", f"--from-file={tmp_path / 'train.py'}")
    kube.apply(reader_pod("photos:5050", "python", "train.py", files="trainer"))

    def phase():
        return kube.get("pod/reader")["status"]["phase"]

    eventually(lambda: phase() in ("Succeeded", "Failed"), "the trainer to end")
    assert kube("logs", "reader").splitlines() == [
        f"rank 0 has read {epochs} epochs of (256, 32, 32, 3)" for epochs in (1, 2)
    ]
    assert phase() == "Succeeded"
