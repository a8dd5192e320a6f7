"""The API server and `slice_shape` must agree on which slices exist."""

import itertools
import re
import subprocess

import pytest
import yaml

from feedline.errors import ConfigError
from feedline.tpu import slice_shape
from tests.cluster.kubectl import CommandError, Kubectl
from tests.cluster.manifests import tpu_job

pytestmark = pytest.mark.cluster

TOPOLOGIES = ["2x4", "4x2", "16x16", "2x2x1", "2x2x8", "4x4x12", "8x4x4", "4x6x8", "16x16x20", "16x24x24"]
SLICES = [
    *itertools.product(["v4", "v5e", "v5p", "v6e", "tpu7x"], TOPOLOGIES, [None]),
    *itertools.product(["v5litepod-8", "v5p-8", "tpu-v6e-slice", "tpu-v9"], [None, "2x4"], [None, 3, 8]),
    *(
        (name, None, None)
        for name in [
            "v4",
            "v4-0",
            "v4-4",
            "v4-32",
            "v4-96",
            "v4-384",
            "v4-8192",
            "v4-8320",
            "v5e-16",
            "v5e-2",
            "v6e-256",
            "v6e-512",
            "v9-8",
        ]
    ),
    ("v5p-256", "4x4x8", None),
    ("v5p-128", "4x4x8", None),
    ("v5p-64", "2x2x8", 4),
]


@pytest.fixture
def api(system):
    return Kubectl(system.kubeconfig, "default")


def exists(*arguments):
    try:
        return bool(slice_shape(*arguments))
    except ConfigError:
        return False


def test_the_api_server_accepts_the_slices_that_exist_and_no_others(api):
    jobs = [
        tpu_job(name=f"slice-{index}", accelerator=accelerator, topology=topology, chipsPerHost=chips)
        for index, (accelerator, topology, chips) in enumerate(SLICES)
    ]
    command = api.command("create", "--dry-run=server", "--filename=-")
    result = subprocess.run(command, input=yaml.safe_dump_all(jobs), capture_output=True, text=True)
    accepted = [SLICES[int(index)] for index in re.findall(r"slice-(\d+) created", result.stdout)]
    assert accepted == [each for each in SLICES if exists(*each)], result.stderr
    assert "evaluating rule" not in result.stderr


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"accelerator": "v5p", "topology": "4x6x8"}, "2x4x4, or AxBxC in multiples of 4"),
        ({"accelerator": "v5p-100", "topology": None}, "one of 8, 16, 32, 64, or a multiple of 128"),
        ({"framework": "tensorflow", "slices": 2}, "TensorFlow runs on one slice"),
        ({"framework": "tensorflow", "accelerator": "tpu7x-8", "topology": None}, "does not run TensorFlow"),
        ({"fatalExitCodes": [0]}, "greater than or equal to 1"),
    ],
)
def test_a_refusal_says_what_would_do(api, spec, reason):
    with pytest.raises(CommandError, match=reason):
        api.apply(tpu_job(**spec), dry_run=True)
