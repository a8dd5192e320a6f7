"""`feedline dispatcher` and `feedline worker`."""

import logging
import os
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli import options
from feedline.cli.signals import on_stop_signals
from feedline.errors import FeedlineError
from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.costs import Sampling
from feedline.profiler.targets import parse_target
from feedline.service.cores import usable_cores
from feedline.service.dispatcher import Dispatcher
from feedline.service.logs import configure_logging
from feedline.service.owner import Owner
from feedline.service.server import Ports
from feedline.service.specs import pipeline_specs
from feedline.service.worker import Worker, WorkerConfig
from feedline.wire.address import LOOPBACK, Address
from feedline.wire.credentials import credentials_for, find_tls_dir
from feedline.wire.data_pb2 import ProcessConfig

log = logging.getLogger(__name__)


def dispatcher(
    host: options.Host = LOOPBACK,
    port: options.Port = 5050,
    http_port: options.HttpPort = None,
    tls_dir: options.TlsDir = None,
    profiler: options.ProfilerSwitch = True,
    log_level: options.Logging = options.LogLevel.INFO,
    owner: options.OwnerOption = None,
) -> None:
    """Run a dispatcher, which tells readers who the workers are."""
    configure_logging(log_level, "dispatcher")
    stop: queue.SimpleQueue[None] = queue.SimpleQueue()
    on_stop_signals(lambda: stop.put(None))
    with _reporting_to(owner) as parent:
        server = Dispatcher(Ports(host, port, http_port, credentials_for(tls_dir, as_server=True)), profiler)
        server.start()
        log.info("listening on %s", server.address)
        parent.report_ready(server.address)
        stop.get()
        server.stop()


def worker(
    dispatcher: Annotated[str, typer.Option(metavar="HOST:PORT", help="The dispatcher to register with.")],
    pipeline: options.Pipelines,
    args: options.Args = None,
    path: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Import from here, before the current folder.")
    ] = None,
    host: options.Host = LOOPBACK,
    port: options.Port = 5051,
    data_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The port for steps.", show_default="the port after --port"),
    ] = None,
    http_port: options.HttpPort = None,
    tls_dir: options.TlsDir = None,
    advertise_host: Annotated[
        str | None, typer.Option(help="The host that readers dial.", show_default="as the dispatcher sees it")
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="How many run pipelines.", show_default="one for each core"),
    ] = None,
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to finish accepted steps on SIGTERM.")
    ] = 20,
    abandon_timeout: Annotated[
        float,
        typer.Option(min=0, help="Restart a process whose step runs on this long after its reader left."),
    ] = 60,
    profiler: options.ProfilerSwitch = True,
    measure_every: Annotated[
        int,
        typer.Option(
            min=0,
            max=MAX_COUNT,
            envvar="FEEDLINE_MEASURE_EVERY",
            help="Measure one run in so many. 0 is none.",
        ),
    ] = Sampling.every,
    measure_after: Annotated[
        int,
        typer.Option(
            min=0, max=MAX_COUNT, envvar="FEEDLINE_MEASURE_AFTER", help="Runs to leave unmeasured at first."
        ),
    ] = Sampling.after,
    debug_url: Annotated[
        list[str] | None,
        typer.Option(
            envvar="FEEDLINE_DEBUG_URLS",
            help="Publish each step's tensors to file:///DIR or grpc://HOST:PORT.",
        ),
    ] = None,
    debug_watch: Annotated[
        list[str] | None,
        typer.Option(
            envvar="FEEDLINE_DEBUG_WATCH", help="Publish the stages that match.", show_default="all"
        ),
    ] = None,
    log_level: options.Logging = options.LogLevel.INFO,
    owner: options.OwnerOption = None,
) -> None:
    """Run a worker, which computes steps for readers."""
    configure_logging(log_level, "worker")
    with _reporting_to(owner) as parent:
        for url in debug_url or ():
            parse_target(url)
        config = WorkerConfig(
            dispatcher=Address.parse(dispatcher),
            ports=Ports(host, port, http_port, credentials_for(tls_dir, as_server=True)),
            data_port=data_port if data_port is not None else port and port + 1,
            advertise_host=advertise_host,
            processes=processes or usable_cores(),
            drain_seconds=drain_timeout,
            profiler=profiler,
            process=ProcessConfig(
                pipelines=pipeline_specs(options.read_entrypoints(pipeline), options.read_args(args)),
                path=[*(os.path.abspath(folder) for folder in path or []), os.getcwd()],
                log_level=log_level,
                abandon_seconds=abandon_timeout,
                measure_every=measure_every,
                measure_after=measure_after,
                debug_urls=debug_url,
                debug_watch=debug_watch,
                tls_dir=find_tls_dir(tls_dir),
            ),
        )
        server = Worker(config)
        on_stop_signals(server.stop)
        server.run(parent.report_ready)


@contextmanager
def _reporting_to(option: str | None) -> Iterator[Owner]:
    owner = Owner(option)
    try:
        yield owner
    except FeedlineError as error:
        if owner.report_failure(error):
            raise typer.Exit(1) from None
        raise
