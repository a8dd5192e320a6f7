import json
from pathlib import Path

import pytest

from tests.golden import order, streams

GOLDEN = Path(order.__file__).parent
STREAMS = json.loads((GOLDEN / "streams-v1.json").read_text())


def test_a_seed_gives_the_same_batches_as_in_every_release():
    assert order.observed() == json.loads((GOLDEN / "order-v1.json").read_text())


@pytest.mark.parametrize("case", streams.CASES)
def test_so_it_does_in_streams_and_mixes(case):
    assert streams.observed(case)["steps"] == STREAMS[case]["steps"]


@pytest.mark.parametrize("case", streams.CASES)
def test_their_saved_states_go_on_where_they_stopped(case):
    loader = streams.loader(case)
    loader.load_state_dict(STREAMS[case]["state"])
    expected = STREAMS[case]["steps"].split()[streams.SAVED_AT :]
    assert streams.digests(loader.steps(), streams.STEPS - streams.SAVED_AT) == expected
