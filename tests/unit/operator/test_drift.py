import pytest

from feedline_operator.objects.drift import satisfies, stamped

WANTED = {"replicas": 2, "env": [{"name": "A", "value": ""}]}


def test_defaults_and_omitted_empty_values_are_no_drift():
    assert satisfies({"replicas": 2, "env": [{"name": "A"}], "paused": False}, WANTED)


@pytest.mark.parametrize(
    "live",
    [
        None,
        WANTED | {"replicas": 0},
        WANTED | {"env": []},
        WANTED | {"env": [{"name": "A", "value": "edited"}]},
        {"env": WANTED["env"]},
    ],
)
def test_a_missing_or_edited_value_is_drift(live):
    assert not satisfies(live, WANTED)


def test_a_field_that_is_no_longer_wanted_is_drift():
    before = stamped({"metadata": {"name": "a"}, "spec": {"kept": 1, "dropped": 1}})
    after = stamped({"metadata": {"name": "a"}, "spec": {"kept": 1}})
    assert satisfies(before, before)
    assert not satisfies(before, after)
