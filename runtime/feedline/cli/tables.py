"""Tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

_BAR = 20


def text(value: object, style: str = "") -> Text:
    """Names come from other people's processes: they must be read as neither markup nor terminal codes."""
    return Text("".join(char if char.isprintable() else "?" for char in str(value)), style)


def table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", no_wrap=True) for name in figures]
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*map(text, row))
    return result


def stage_table(stages: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        (
            stage["name"],
            "#" * round(_BAR * stage["share"]),
            f"{stage['share']:.0%}",
            f"{1000 * stage['wall_seconds_per_step']:,.3f}",
            f"{1000 * stage['cpu_seconds_per_step']:,.3f}",
            decimal(round(stage["bytes_per_step"])) if stage["bytes_per_step"] else "",
        )
        for stage in stages
    ]
    return table(("Stage, for one step", ""), ("Share", "Wall ms", "CPU ms", "Output"), rows)
