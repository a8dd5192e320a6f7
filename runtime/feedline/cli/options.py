"""Options that several commands share, and how their text is read."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from feedline.errors import ConfigError
from feedline.wire.messages import json_object


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


Pipelines = Annotated[
    list[str],
    typer.Option("--pipeline", metavar="NAME=MODULE:FUNCTION", help="A pipeline to offer. Repeatable."),
]
Args = Annotated[
    list[str] | None,
    typer.Option(
        "--args", metavar="NAME=JSON", help="Keyword arguments for a pipeline's function. Repeatable."
    ),
]
Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is every interface.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port. 0 picks free ports.")]
HttpPort = Annotated[int | None, typer.Option(min=0, max=65535, help="Serve probes and figures over HTTP.")]
Logging = Annotated[LogLevel, typer.Option(help="The least severe message to log.")]
OwnerOption = Annotated[str | None, typer.Option(hidden=True)]


def read_entrypoints(values: list[str]) -> dict[str, str]:
    return _by_name("--pipeline", "NAME=MODULE:FUNCTION", values)


def read_args(values: list[str] | None) -> dict[str, dict[str, Any]]:
    texts = _by_name("--args", "NAME=JSON", values or [])
    return {name: json_object(text, f"--args for {name!r}") for name, text in texts.items()}


def _by_name(flag: str, form: str, values: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for value in values:
        name, equals, rest = value.partition("=")
        if not (name and equals):
            raise ConfigError(f"{flag} takes {form}, not {value!r}")
        if name in named:
            raise ConfigError(f"{flag} is given twice for {name!r}")
        named[name] = rest
    return named
