"""A trace in the JSON format that Perfetto and chrome://tracing open."""

from typing import Any

from feedline.profiler.profiler_pb2 import XSpace
from feedline.profiler.xspace import events


def trace_json(space: XSpace) -> dict[str, Any]:
    entries: list[dict[str, Any]] = []
    pids: dict[str, int] = {}
    tids: dict[tuple[str, str], int] = {}
    for event in events(space):
        row = event.plane, event.row
        if event.plane not in pids:
            pids[event.plane] = len(pids) + 1
            entries.append(
                {"ph": "M", "name": "process_name", "pid": len(pids), "args": {"name": event.plane}}
            )
        if row not in tids:
            tids[row] = len(tids) + 1
            where = {"pid": pids[event.plane], "tid": tids[row]}
            entries.append({"ph": "M", "name": "thread_name", **where, "args": {"name": event.row}})
        entries.append(
            {
                "ph": "X",
                "name": event.name,
                "pid": pids[event.plane],
                "tid": tids[row],
                "ts": event.start_us,
                "dur": event.duration_us,
                "args": event.details,
            }
        )
    return {"traceEvents": entries}
