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
    # The order of the lines proves nothing: a finished job's log replays in the same order.
    deleted = re.search(r"Deleted the worker pod \S+ with the trainers at: epoch (\d+)/20", output)
    assert deleted
    assert int(deleted[1]) < 19, "no whole epoch was read after the deletion"
    assert float(re.search(r"test accuracy: ([\d.]+)", output)[1]) > 0.95
    assert "exactly once: " in output
    assert re.search(r"tpujob.feedline.dev/digits +Succeeded", output)
