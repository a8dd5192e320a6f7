"""Chooses and stacks the feeds that a reader needs."""

from feedline.client.feed import Feed, InProcessFeed
from feedline.client.lanes.book import Book
from feedline.client.lanes.in_process import InProcessLanes
from feedline.client.lanes.regroup import RegroupingFeed
from feedline.client.placement import DeviceFeed
from feedline.client.remote import RemoteFeed
from feedline.devices.device import HOST, Device
from feedline.pipeline.executor import Executor
from feedline.pipeline.plan import Plan


def local_feed(executor: Executor, book: Book) -> Feed:
    return InProcessLanes(executor, book) if executor.outline.lanes else InProcessFeed(executor)


def complete(base: Feed, plan: Plan, book: Book, device: Device = HOST) -> Feed:
    """What a local or remote feed needs on top, once its plan is known."""
    feed = RegroupingFeed(base, book) if plan.regroups else base
    return (
        feed if device == HOST else DeviceFeed(feed, device, base if isinstance(base, RemoteFeed) else None)
    )
