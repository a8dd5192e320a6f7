import numpy as np

import feedline as fl
from benchmarks.peers import work
from tests.support.compare import frozen


def test_the_peers_pack_tokens_as_feedline_does():
    rng = np.random.default_rng(0)
    documents = [
        {"tokens": rng.integers(50_000, size=size, dtype=np.int32)} for size in rng.integers(1, 2500, 200)
    ]
    ours = list(fl.Loader(fl.source(documents).pack(work.ROW_TOKENS).batch(work.TOKEN_BATCH, lanes=1)))
    assert len(ours) > 2
    assert frozen(list(work.pack(documents))) == frozen(ours[:-1])
