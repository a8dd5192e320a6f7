import pytest

from feedline.errors import ConfigError
from feedline.tpu import slice_shape


@pytest.mark.parametrize(
    ("topology", "hosts", "chips_per_host"),
    [
        ("1x1", 1, 1),
        ("2x2", 1, 4),
        ("2x4", 2, 4),
        ("4x4", 4, 4),
        ("4x8", 8, 4),
        ("8x8", 16, 4),
        ("8x16", 32, 4),
        ("16x16", 64, 4),
    ],
)
def test_v5e_slices_divide_into_hosts(topology, hosts, chips_per_host):
    shape = slice_shape("v5e", topology)
    assert (shape.hosts, shape.chips_per_host) == (hosts, chips_per_host)
    assert shape.accelerator.node_label == "tpu-v5-lite-podslice"


def test_an_unknown_accelerator_lists_the_known_ones():
    with pytest.raises(ConfigError, match="unknown accelerator 'v9'; use one of v5e"):
        slice_shape("v9", "2x2")


def test_an_unknown_topology_lists_the_known_ones():
    with pytest.raises(ConfigError, match="v5e has no topology '3x3'; use one of 1x1, 2x2"):
        slice_shape("v5e", "3x3")
