"""What a process holds, and whether that has grown."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from feedline.wire.frames import MAX_SLOTS


class Usage(NamedTuple):
    megabytes: float
    """Resident and private."""
    threads: int
    descriptors: int
    """But for slots."""
    slots: int
    """Of shared memory. A connection makes them as it needs them, so they have a bound instead."""

    @classmethod
    def of(cls, pid: int) -> "Usage":
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        targets = []
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(os.readlink(entry))
        slots = sum("feedline-slot" in target for target in targets)
        return cls(
            int(status["RssAnon"].split()[0]) / 1024, int(status["Threads"]), len(targets) - slots, slots
        )


# Pools of threads fill as they are needed, and allocators keep what a burst has made them take.
SLACK = Usage(megabytes=4, threads=4, descriptors=2, slots=0)
DISPATCHER_SLACK = SLACK._replace(threads=8)


def excess(before: Usage, after: Usage, slack: Usage, local_connections: int) -> list[str]:
    """What has grown past its slack, in words."""
    bounds = Usage(*map(sum, zip(before, slack, strict=True)))._replace(slots=MAX_SLOTS * local_connections)
    return [
        f"{name} went from {first:.0f} to {last:.0f}, past {bound:.0f}"
        for name, first, last, bound in zip(Usage._fields, before, after, bounds, strict=True)
        if last > bound
    ]
