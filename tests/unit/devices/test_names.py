import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.devices.names import DeviceName, host_device

NUMBERS = st.none() | st.integers(0, 10**6)
JOBS = st.none() | st.from_regex(r"[a-z][a-z0-9_-]{0,9}", fullmatch=True)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("/job:worker/replica:0/task:3/device:GPU:0", DeviceName("GPU", 0, "worker", 0, 3)),
        ("/replica:0/task:0/device:CPU:0", DeviceName("CPU", 0, None, 0, 0)),
        ("cpu", DeviceName("CPU")),
        ("cuda", DeviceName("GPU")),
        ("cuda:1", DeviceName("GPU", 1)),
    ],
)
def test_both_forms_are_read(text, name):
    assert DeviceName.parse(text) == name


@given(st.builds(DeviceName, st.sampled_from(["CPU", "GPU", "TPU"]), NUMBERS, JOBS, NUMBERS, NUMBERS))
def test_a_name_parses_back(name):
    assert DeviceName.parse(str(name)) == name


def test_a_job_cannot_smuggle_in_other_parts():
    assert host_device("a/task:9;b", 2) == "/job:a_task_9_b/replica:0/task:2/device:CPU:0"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda source: fl.Loader(source, device="gpu"), "a device is cpu, cuda, cuda:N or /job"),
        (lambda source: fl.Loader(source, device="cuda:-1"), "a device is cpu"),
        (lambda source: fl.Loader(source, device="/device:TPU:0"), "give the Loader a jax.Device"),
        (
            lambda source: len(fl.Loader(source, device=0)),
            "a torch.device, a jax.Device or a Sharding, not 0",
        ),
        (lambda source: source.to("cuda"), "to must come after batch"),
        (lambda source: source.batch(1).to(0), "to takes a name"),
    ],
)
def test_a_bad_device_is_refused(build, reason):
    with pytest.raises(fl.ConfigError, match=reason):
        build(fl.source([1]))
