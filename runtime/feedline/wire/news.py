"""A run's news, to and from its messages."""

from feedline.pipeline.block import News
from feedline.pipeline.skipping import Origin, Skip
from feedline.wire import data_pb2 as data
from feedline.wire.lanes_pb2 import LaneFacts
from feedline.wire.messages import sendable

_LONGEST_REASON = 2000


def encode_facts(lane: int, news: News) -> LaneFacts:
    cursors = [LaneFacts.Cursor(row=row, text=text) for row, text in news.cursors]
    return LaneFacts(
        lane=lane, cursors=cursors, reach=news.reach, length=news.length, witnesses=news.witnesses
    )


def decode_facts(facts: LaneFacts) -> News:
    cursors = [(cursor.row, cursor.text) for cursor in facts.cursors]
    length = facts.length if facts.HasField("length") else None
    return News([], cursors, facts.reach, length, dict(facts.witnesses))


def add_news(message: data.Steps, news: News, lane: int | None) -> None:
    for step, skip in news.skips:
        record, reason = sendable(skip.record), sendable(skip.reason, _LONGEST_REASON)
        message.skips.add(
            step=step,
            stage=skip.stage,
            record=record,
            reason=reason,
            part=sendable(skip.origin.part),
            epoch=skip.origin.epoch,
            limit=skip.limit,
        )
    if lane is not None:
        message.facts.CopyFrom(encode_facts(lane, news))


def read_news(message: data.Steps) -> News:
    news = decode_facts(message.facts) if message.HasField("facts") else News()
    news.skips = [
        (s.step, Skip(s.stage, s.record, s.reason, Origin(s.part, s.epoch), s.limit)) for s in message.skips
    ]
    return news
