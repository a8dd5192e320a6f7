"""A loader's state as plain JSON. Every format that was ever released must keep loading."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.errors import ConfigError, StateError
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.fingerprint import differences
from feedline.pipeline.plan import Plan, Position

STATE_FORMAT = 1

StateDict = Mapping[str, Any]


class State(NamedTuple):
    position: Position
    finished: bool


def encode_state(state: State, plan: Plan) -> dict[str, Any]:
    return {
        "format": STATE_FORMAT,
        "order": _order(plan),
        "epoch": state.position.epoch,
        "row": state.position.row,
        "finished": state.finished,
    }


def decode_state(saved: StateDict | Sequence[StateDict], plan: Plan) -> State:
    """Read one rank's state, or a list of all ranks' states."""
    states = {_decode_one(each, plan) for each in (saved if isinstance(saved, list | tuple) else [saved])}
    if not states:
        raise StateError("the list of states is empty")
    if len(states) > 1:
        places = "; ".join(f"epoch {epoch}, row {row}" for (epoch, row), _ in sorted(states))
        raise StateError(f"the ranks' states were saved at different steps: {places}")
    return states.pop()


def _order(plan: Plan) -> dict[str, Any]:
    return {**plan.outline.order, "seed": plan.reading.seed}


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
    if changed := differences(order, _order(plan)):
        raise StateError(f"the state belongs to another order of records: {changed}")
    try:
        epoch = whole_number("epoch", saved.get("epoch"))
        row = whole_number("row", saved.get("row"), 0, plan.rows)
    except ConfigError as error:
        raise StateError(f"the state is damaged: {error}") from None
    return State(Position(epoch, row), bool(finished) or row == plan.rows > 0)
