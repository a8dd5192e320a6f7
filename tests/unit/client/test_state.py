import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl

GOLDEN = json.loads((Path(__file__).parents[2] / "golden/state-v1.json").read_text())
PIPELINES = {
    "shuffle": fl.source(range(5000)).shuffle().batch(6),
    "sample": fl.source(range(3)).sample([1, 2, 3], 30).batch(6),
}
STATE = GOLDEN["mid-epoch"]["state"]


@pytest.mark.parametrize("case", GOLDEN.values(), ids=GOLDEN)
def test_a_state_of_format_1_still_resumes(case):
    loader = fl.Loader(PIPELINES[case["pipeline"]], seed=11, repeat=case["repeat"])
    loader.load_state_dict(case["state"])
    assert next(iter(loader)).tolist() == case["next"]


@given(
    size=st.integers(0, 60),
    shuffle=st.booleans(),
    repeat=st.booleans(),
    # Each life of the job: its world size, its rows for each rank, and the steps until it is stopped.
    lives=st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 9)), min_size=1, max_size=5
    ),
)
def test_any_series_of_resumes_reads_the_rows_of_one_long_run(size, shuffle, repeat, lives):
    repeat = repeat and size > 0
    source = fl.source(np.arange(size))
    source = source.shuffle() if shuffle else source
    state, rows = None, []
    for world_size, rank_rows, steps in lives:
        pipeline = source.batch(world_size * rank_rows, tail="pad")
        ranks = [fl.Loader(pipeline, rank=r, world_size=world_size, repeat=repeat) for r in range(world_size)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        for parts in zip(*(itertools.islice(loader.steps(), steps) for loader in ranks), strict=True):
            rows += [row for part in parts for row in part.data[part.valid].tolist()]
        states = [loader.state_dict() for loader in ranks]
        assert states == states[:1] * world_size
        state = json.loads(json.dumps(states[-1]))

    whole = fl.Loader(source)
    expected = [row for _ in range(len(rows) // max(size, 1) + 1) for row in whole]
    assert rows == expected[: len(rows)]


def test_a_list_of_all_ranks_states_loads_if_they_agree():
    loader = fl.Loader(PIPELINES["shuffle"], seed=11)
    loader.load_state_dict([STATE, STATE])
    assert loader.state_dict() == STATE
    with pytest.raises(fl.StateError, match="different steps: epoch 0, row 6; epoch 0, row 600"):
        loader.load_state_dict([STATE, {**STATE, "row": 6}])


def test_other_sampling_weights_are_another_order():
    with pytest.raises(fl.StateError, match="sample was '30 by weights"):
        fl.Loader(fl.source(range(3)).sample([3, 2, 1], 30), seed=11).load_state_dict(
            GOLDEN["sampled"]["state"]
        )


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (json.dumps(STATE), "not a str"),
        ({"model": 1, "loader": STATE}, r"its keys are \['model', 'loader'\]"),
        ([], "empty"),
        ({**STATE, "format": 2}, "format 2.*upgrade"),
        ({**STATE, "order": {**STATE["order"], "version": 2}}, "version was 2"),
        ({**STATE, "order": None}, "damaged"),
        ({**STATE, "row": 5001}, "row must be at most 5000"),
        ({**STATE, "epoch": "1"}, "epoch must be a whole number"),
    ],
)
def test_a_bad_state_is_refused_with_the_cause(state, reason):
    with pytest.raises(fl.StateError, match=reason):
        fl.Loader(PIPELINES["shuffle"], seed=11).load_state_dict(state)
