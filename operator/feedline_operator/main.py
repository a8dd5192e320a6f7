"""The `feedline-operator` command."""

import asyncio
import logging
import sys
from typing import Annotated

import typer

from feedline_operator.config import OperatorConfig

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def operator(
    worker_image: Annotated[
        str, typer.Option(envvar="FEEDLINE_WORKER_IMAGE", help="The image of a DataService that names none.")
    ] = "localhost/feedline-worker:dev",
    gpu_worker_image: Annotated[
        str, typer.Option(envvar="FEEDLINE_GPU_WORKER_IMAGE", help="That of its workers, if they have GPUs.")
    ] = "localhost/feedline-worker-gpu:dev",
    tensorflow_image: Annotated[
        str, typer.Option(envvar="FEEDLINE_TENSORFLOW_IMAGE", help="That of one whose engine is tensorflow.")
    ] = "localhost/feedline-tensorflow:dev",
    namespace: Annotated[
        str | None, typer.Option(envvar="FEEDLINE_NAMESPACE", help="The namespace of the operator's own pod.")
    ] = None,
    host: Annotated[str, typer.Option(help="Where /healthz and /readyz listen.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="Their port; 0 picks one.")] = 8080,
) -> None:
    """Runs DataServices and TPUJobs, from a pod or against the current kubeconfig."""
    # The command is installed with or without the extra that it needs.
    try:
        from feedline_operator.kube.client import CredentialsError
        from feedline_operator.manager import run_operator
    except ModuleNotFoundError as error:
        sys.exit(f"feedline-operator: {error}; install Feedline with its 'operator' extra")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", level=logging.WARNING)
    logging.getLogger("feedline_operator").setLevel(logging.INFO)
    config = OperatorConfig(
        worker_image=worker_image,
        gpu_worker_image=gpu_worker_image,
        tensorflow_image=tensorflow_image,
        namespace=namespace,
    )
    try:
        asyncio.run(run_operator(config, host, http_port))
    except (CredentialsError, OSError) as error:
        sys.exit(f"feedline-operator: {error}")


def main() -> None:
    app()
