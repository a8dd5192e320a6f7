"""A loader's state as plain JSON. Every format that was ever released must keep loading."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.client.lanes.book import Book, Edit
from feedline.errors import ConfigError, PipelineError, StateError
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.block import News
from feedline.pipeline.fingerprint import differences
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.streams.cursors import LaneCursor

log = logging.getLogger("feedline")

STATE_FORMAT = 1

StateDict = Mapping[str, Any]

_ROW = re.compile(r"[0-9]{1,19}")
_SKIPS = "skips bad records"


class State(NamedTuple):
    position: Position
    finished: bool


def encode_state(state: State, plan: Plan, book: Book) -> dict[str, Any]:
    epoch, row = state.position
    encoded: dict[str, Any] = {"epoch": epoch, "row": row, "finished": state.finished}
    mixed = row
    if plan.lanes:
        encoded["lanes"] = lanes = [] if state.finished else _encode_lanes(state.position, plan, book)
        mixed = max((LaneCursor.parse(cursor).mixed for cursor, _ in lanes if cursor), default=0)
    if plan.outline.phases:
        encoded["mixed"] = mixed
    if plan.outline.phases and plan.lanes:
        # Until the lanes have been replayed, nothing has shown that an edit fits them.
        unproven = book.edit if book.edit and book.edit.resumed_at == state.position else None
        encoded["schedule"] = unproven.old_schedule if unproven else _schedule(plan)
    return {"format": STATE_FORMAT, "order": _order(plan, mixed), **encoded}


def decode_state(saved: StateDict | Sequence[StateDict], plan: Plan, book: Book) -> State:
    """Read one rank's state, or a list of all ranks' states. What they know of lanes goes into `book`."""
    listed: Sequence[Any] = saved if isinstance(saved, list | tuple) else [saved]
    states = {_decode_one(each, plan) for each in listed}
    if not states:
        raise StateError("the list of states is empty")
    if len(states) > 1:
        places = "; ".join(f"epoch {epoch}, row {row}" for (epoch, row), _ in sorted(states))
        raise StateError(f"the ranks' states were saved at different steps: {places}")
    state = states.pop()
    book.edit = None
    if plan.lanes and not state.finished:
        _restore_lanes(
            [_decode_lanes(each.get("lanes"), plan) for each in listed], state.position, plan, book
        )
        if plan.outline.phases:
            book.edit = _find_edit(listed[0].get("schedule"), state.position, plan, book)
    return state


def _schedule(plan: Plan) -> dict[str, str]:
    """Each phase's digest, by its start row."""
    return {
        str(start): hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
        for start, facts in plan.outline.phases
    }


def _find_edit(saved: object, position: Position, plan: Plan, book: Book) -> Edit | None:
    if not (isinstance(saved, Mapping) and all(_ROW.fullmatch(str(start)) for start in saved)):
        raise StateError("the state is damaged: it needs a 'schedule' dict")
    old, new = {str(start): digest for start, digest in saved.items()}, _schedule(plan)
    changed = [int(start) for start in old.keys() | new.keys() if old.get(start) != new.get(start)]
    return Edit(position, book.lane_row(plan, position), min(changed), old) if changed else None


def _order(plan: Plan, mixed: int) -> dict[str, Any]:
    order = {**plan.outline.order_until(mixed), "seed": plan.reading.seed}
    if plan.lanes or plan.outline.phases:
        order["repeat"] = plan.reading.repeat
    if plan.lanes and plan.outline.skips:
        order[_SKIPS] = True
    return order


def _decode_one(saved: object, plan: Plan) -> State:
    if not isinstance(saved, Mapping):
        raise StateError(f"a loader's state is the dict from state_dict(), not a {type(saved).__name__}")
    if "format" not in saved:
        raise StateError(f"this is not a loader's state: its keys are {list(saved)[:8]}")
    if saved["format"] != STATE_FORMAT:
        raise StateError(
            f"the state has format {saved['format']!r}, and this release reads format {STATE_FORMAT}; "
            "if a newer Feedline saved it, upgrade"
        )
    order, finished = saved.get("order"), saved.get("finished")
    if not isinstance(order, Mapping) or finished not in (True, False):
        raise StateError("the state is damaged: it needs an 'order' dict and a 'finished' boolean")
    try:
        ours = _order(plan, whole_number("mixed", saved.get("mixed", 0)))
        if _SKIPS not in order:
            ours.pop(_SKIPS, None)  # a run that stopped at a bad record may go on by skipping it
        if changed := differences(order, ours):
            raise StateError(f"the state belongs to another order of records: {changed}")
        epoch = whole_number("epoch", saved.get("epoch"))
        row = whole_number("row", saved.get("row"), 0, plan.rows)
        if plan.lanes and row % plan.batch:
            raise ConfigError(f"row {row} is not at a step")
    except ConfigError as error:
        raise StateError(f"the state is damaged: {error}") from None
    return State(Position(epoch, row), bool(finished) or row == plan.rows > 0)


def _encode_lanes(position: Position, plan: Plan, book: Book) -> list[Any]:
    """Each lane's cursor, and its length if it has ended. A later end may move with a new schedule."""
    row, lanes = book.lane_row(plan, position), []
    for lane in range(plan.lanes):
        length = book.length(position.epoch, lane)
        lanes.append(
            [book.cursor(position.epoch, lane, row), None if length is None or length >= row else length]
        )
    return lanes


def _decode_lanes(saved: Any, plan: Plan) -> list[News]:
    try:
        if len(saved) != plan.lanes:
            raise ValueError(f"it has {len(saved)} of {plan.lanes}")
        return [
            News(
                cursors=[(LaneCursor.parse(cursor).row, cursor)] if cursor else [],
                length=None if length is None else whole_number("a length", length),
            )
            for cursor, length in saved
        ]
    except (TypeError, ValueError) as error:
        raise StateError(f"the state's lanes are damaged: {error}") from None


def _restore_lanes(ranks: list[list[News]], position: Position, plan: Plan, book: Book) -> None:
    try:
        for lanes in ranks:
            for lane, news in enumerate(lanes):
                book.note(position.epoch, lane, news, firsthand=False)
    except PipelineError as error:
        raise StateError(f"the state does not fit what has been read: {error}") from None
    row = book.lane_row(plan, position)
    if row and (unknown := sum(not book.cursor(position.epoch, lane, row) for lane in plan.own_lanes)):
        log.warning(
            "the state has no cursor for %d of this rank's lanes, so Feedline replays them from the epoch's "
            "start; a list of all ranks' states would be quicker",
            unknown,
        )
