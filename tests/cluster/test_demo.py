import re

import pytest

from tests.cluster.kubectl import run

pytestmark = pytest.mark.cluster


@pytest.mark.timeout(600)
def test_the_cluster_demo_trains_through_the_loss_of_a_worker(system):
    try:
        output = run("hack/cluster-demo")
    finally:
        system("delete", "namespace", "feedline-demo", "--ignore-not-found", "--wait=false")

    print(output)
    victim = re.search(r"Deleting the worker pod (\S+)", output)
    assert victim
    assert victim.end() < output.index("epoch 20/20")
    assert float(re.search(r"test accuracy: ([\d.]+)", output)[1]) > 0.95
    assert "exactly once: " in output
    assert re.search(r"tpujob.feedline.dev/digits +Succeeded", output)
