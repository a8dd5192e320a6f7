import json
from pathlib import Path

from tests.golden import order


def test_a_seed_gives_the_same_batches_as_in_every_release():
    assert order.observed() == json.loads(Path(order.__file__).with_name("order-v1.json").read_text())
