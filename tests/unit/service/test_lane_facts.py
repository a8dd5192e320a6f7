import pytest

from feedline.errors import RefusedError
from feedline.pipeline.plan import MAX_LANES
from feedline.service import lane_facts
from feedline.service.lane_facts import LaneCache
from feedline.wire.lanes_pb2 import TradeRequest, TradeResponse


def trade(cache, *facts, stream=b"s", row=0, now=0.0):
    response = cache.trade(TradeRequest(stream=stream, row=row, facts=facts), now)
    return {each.lane: each for each in TradeResponse.FromString(response).facts}


def test_a_reader_gets_each_lanes_last_cursor_before_its_row():
    cache = LaneCache()
    trade(
        cache,
        {"lane": 3, "reach": 31, "cursors": [{"row": row, "text": f"at {row}"} for row in (10, 20, 30)]},
    )
    assert [cursor.text for cursor in trade(cache, row=29)[3].cursors] == ["at 20"]
    assert (list(trade(cache, row=9)[3].cursors), trade(cache)[3].reach) == ([], 31)
    assert trade(cache, stream=b"another") == {}


def test_whoever_contradicts_the_cache_hears_so_and_the_next_run_starts_clean():
    cache = LaneCache()
    trade(cache, {"lane": 0, "length": 5}, {"lane": 1, "length": 5})
    assert trade(cache, {"lane": 0, "reach": 6})[0].length == 5
    assert [(each.lane, each.HasField("length")) for each in trade(cache).values()] == [(0, False)]


def test_it_forgets_what_is_old_and_what_does_not_fit(monkeypatch):
    cache = LaneCache()
    trade(cache, {"lane": 0})
    assert trade(cache, now=lane_facts.KEEP_SECONDS + 1) == {}

    monkeypatch.setattr(lane_facts, "MAX_BYTES", 70_000)
    for stream in range(9):
        trade(cache, {"lane": 0, "cursors": [{"text": "x" * 10_000}]}, stream=bytes([stream]))
    assert [bool(trade(cache, stream=bytes([stream]))) for stream in (0, 5, 6, 8)] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("facts", [[{"lane": MAX_LANES}], [{"lane": 0}] * (MAX_LANES + 1)])
def test_more_lanes_than_a_stream_can_have_are_refused(facts):
    with pytest.raises(RefusedError, match=f"at most {MAX_LANES} lanes"):
        trade(LaneCache(), *facts)


def test_an_answer_that_was_given_before_is_not_repeated_once_the_lane_has_news():
    cache = LaneCache()
    trade(cache, {"lane": 0, "reach": 5, "cursors": [{"row": 2, "text": "early"}]})
    trade(cache, {"lane": 0, "reach": 9, "cursors": [{"row": 1, "text": "earlier"}]}, row=4)
    assert [trade(cache, row=row)[0].cursors[0].text for row in (1, 4)] == ["earlier", "early"]
    assert trade(cache, row=4)[0].reach == 9
    assert [len(trade(cache, row=row)[0].cursors) for row in (2**64 - 1, 0, 1)] == [1, 0, 1]
