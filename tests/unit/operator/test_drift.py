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


@pytest.mark.parametrize(
    ("written", "stored", "same"),
    [
        (8, "8", True),
        (0.5, "500m", True),
        ("1024Mi", "1Gi", True),
        ("1e3", "1k", True),
        (8, "4", False),
        ("1G", "1Gi", False),
        ("lots", "1", False),
    ],
)
def test_quantities_are_compared_by_amount(written, stored, same):
    assert satisfies({"limits": {"cpu": stored}}, {"limits": {"cpu": written}}) == same


@pytest.mark.parametrize("field", ["automountServiceAccountToken", "allowPrivilegeEscalation"])
def test_a_safeguard_that_was_removed_is_drift(field):
    assert satisfies({field: False}, {field: False})
    assert not satisfies({}, {field: False})


def test_other_text_is_compared_as_text():
    assert not satisfies({"value": "1000m"}, {"value": "1"})


def test_a_key_added_to_a_selector_is_drift():
    assert not satisfies({"selector": {"app": "a", "more": "b"}}, {"selector": {"app": "a"}})
