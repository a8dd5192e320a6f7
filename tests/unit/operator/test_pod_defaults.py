import json

import pytest

from feedline_operator.pod_defaults import parse_pod_defaults


def test_each_component_gets_its_own_template_over_the_common_one():
    common = {"spec": {"nodeSelector": {"zone": "a", "pool": "any"}}}
    defaults = parse_pod_defaults(
        json.dumps({"all": common, "worker": {"spec": {"nodeSelector": {"pool": "cpu"}}}})
    )

    assert defaults.worker == {"spec": {"nodeSelector": {"zone": "a", "pool": "cpu"}}}
    assert defaults.dispatcher == defaults.trainer == common


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Invalid JSON"),
        ('{"workers": {}}', "workers: Extra inputs"),
        ('{"all": {"metadata": {"labels": {"a": 1}}}}', "all.metadata.labels.a: "),
        ('{"trainer": {"spec": {"containers": [{"name": "a"}]}}}', "trainer cannot have containers"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_pod_defaults(text)
