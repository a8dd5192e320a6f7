"""`feedline local`."""

import logging
import os
import shutil
import signal
import sys
from dataclasses import replace
from typing import Annotated

import typer

from feedline.cli import options
from feedline.errors import ConfigError
from feedline.service.hosts import local_gang, run_hosts
from feedline.service.local import MAX_WORKERS, LocalService
from feedline.service.logs import configure_logging
from feedline.tpu import DEFAULT_JOB_NAME, Framework
from feedline.wire.credentials import TLS_DIR_VARIABLE, find_tls_dir

log = logging.getLogger(__name__)


def local(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The trainer.")],
    pipeline: options.Pipelines,
    args: options.Args = None,
    workers: Annotated[int, typer.Option(min=1, max=MAX_WORKERS, help="Workers, of one process each.")] = 2,
    hosts: Annotated[int, typer.Option(min=1, max=256, help="The hosts of each slice.")] = 1,
    slices: Annotated[int, typer.Option(min=1, max=16, help="More than one rehearses multislice.")] = 1,
    framework: Annotated[Framework, typer.Option(help="Whose variables COMMAND gets.")] = "jax",
    job_name: Annotated[str, typer.Option(help="The hosts' job in device names.")] = DEFAULT_JOB_NAME,
    tls_dir: options.TlsDir = None,
) -> None:
    """Run a service on this machine, and COMMAND once for each host, with a TPUJob's environment."""
    configure_logging("info", "local")
    if shutil.which(command[0]) is None:
        raise ConfigError(f"cannot run {command[0]!r}: there is no such command")
    gang = local_gang(hosts, slices=slices, framework=framework, job_name=job_name)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.path.insert(0, "")
    if tls_dir is not None:
        os.environ[TLS_DIR_VARIABLE] = find_tls_dir(tls_dir)  # for the service and the hosts alike
    with LocalService(options.read_entrypoints(pipeline), workers, args=options.read_args(args)) as service:
        log.info("the service is up; see it with `feedline status %s`", service.address)
        raise typer.Exit(run_hosts(command, replace(gang, service=service.address)))
