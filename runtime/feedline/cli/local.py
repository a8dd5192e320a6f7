"""`feedline local`."""

import logging
import os
import shutil
import signal
import sys
from typing import Annotated

import typer

from feedline.cli import options
from feedline.errors import ConfigError
from feedline.service.hosts import run_hosts
from feedline.service.local import MAX_WORKERS, LocalService
from feedline.service.logs import configure_logging
from feedline.wire.credentials import TLS_DIR_VARIABLE, find_tls_dir

log = logging.getLogger(__name__)


def local(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The trainer.")],
    pipeline: options.Pipelines,
    args: options.Args = None,
    workers: Annotated[int, typer.Option(min=1, max=MAX_WORKERS, help="Workers, of one process each.")] = 2,
    hosts: Annotated[int, typer.Option(min=1, max=256, help="How many copies of COMMAND to run.")] = 1,
    tls_dir: options.TlsDir = None,
) -> None:
    """Run a service on this machine, and COMMAND once for each host, with a TPUJob's environment."""
    configure_logging("info", "local")
    if shutil.which(command[0]) is None:
        raise ConfigError(f"cannot run {command[0]!r}: there is no such command")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.path.insert(0, "")
    if tls_dir is not None:
        os.environ[TLS_DIR_VARIABLE] = find_tls_dir(tls_dir)  # for the service and the hosts alike
    with LocalService(options.read_entrypoints(pipeline), workers, args=options.read_args(args)) as service:
        log.info("the service is up; see it with `feedline status %s`", service.address)
        raise typer.Exit(run_hosts(command, hosts, service.address))
