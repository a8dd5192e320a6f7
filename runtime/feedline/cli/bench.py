"""`feedline bench`."""

import json
import sys
import time
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from feedline.cli import options, tables
from feedline.errors import ConfigError
from feedline.pipeline.costs import CostModel, Costs, Sampling
from feedline.pipeline.plan import Plan, Position, Reading
from feedline.service.verdict import blame, workers_for

if TYPE_CHECKING:
    from feedline.pipeline.builder import Pipeline


def bench(
    entrypoint: options.Entrypoint,
    args: options.FunctionArgs = "{}",
    params: options.Params = "{}",
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 5.0,
    rate: Annotated[
        float | None, typer.Option(help="The global batches a second that the job will take.")
    ] = None,
    processes: Annotated[int, typer.Option(min=1, help="The cores that each worker will have.")] = 1,
    as_json: options.Json = False,
) -> None:
    """Measure a pipeline's stages in this process, and say how many workers a step rate needs."""
    if rate is not None and not 0 < rate < 1e12:
        raise ConfigError(f"--rate must be a number of steps a second above zero, not {rate}")
    with redirect_stdout(sys.stderr):  # what the pipeline prints is no part of the report
        costs = _measure(options.load_entrypoint(entrypoint, args, params), seconds)
    kind, stage, cause = blame(costs)
    report: dict[str, Any] = {
        "steps": round(costs.steps),
        "steps_per_second": 1 / costs.seconds_per_step,
        "stages": costs.table(),
        "bottleneck": {"kind": kind, "stage": stage},
        "workers_needed": workers_for(rate * costs.seconds_per_step, processes) if rate else None,
    }
    if as_json:
        print(json.dumps(report, indent=2))
        return
    summary = (
        f"One process makes {report['steps_per_second']:,.1f} steps a second. The bottleneck is {cause}."
    )
    if rate:
        each = f"{processes} process{'' if processes == 1 else 'es'}"
        summary += (
            f" Workers needed for {rate:g} steps a second, with {each} each: {report['workers_needed']}."
        )
    Console().print(tables.stage_table(report["stages"]), "", tables.text(summary), sep="\n")


def _measure(pipeline: "Pipeline", seconds: float) -> Costs:
    from feedline.client.feeds import local_feed
    from feedline.client.lanes.book import Book
    from feedline.pipeline.executor import Executor

    if pipeline.indexed and not pipeline.order.rows:
        raise ConfigError("the pipeline has no records to measure")
    plan, book = Plan(pipeline.outline(), Reading(repeat=True)), Book()
    # The first step pays for imports and cold caches.
    model = CostModel(Sampling(every=1, after=max(1, plan.lanes)))
    feed = local_feed(Executor(pipeline, model), book)
    position = plan.after(Position(0, 0), len(feed.read(plan, Position(0, 0)).data))
    began, elapsed = time.monotonic(), -1.0
    with Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    ) as progress:
        task = progress.add_task("Measuring", total=seconds)
        while elapsed < seconds:
            book.forget_before(plan, position)
            position = plan.after(position, len(feed.read(plan, position).data))
            elapsed = time.monotonic() - began
            progress.update(task, completed=elapsed)
    return model.totals()
