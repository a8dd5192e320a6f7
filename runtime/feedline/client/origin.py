"""Checks of the arguments that say where a loader's steps come from: a service, or this process."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError
from feedline.pipeline.builder import Pipeline
from feedline.wire.address import Address
from feedline.wire.frames import MAX_PARAMS_BYTES
from feedline.wire.messages import json_text


def find_service(service: str | None, pipeline: str) -> Address:
    address = service or os.environ.get("FEEDLINE_SERVICE")
    if not address:
        raise ConfigError(
            f"no service to read {pipeline!r} from: pass service=, set FEEDLINE_SERVICE, run under "
            "`feedline local`, or pass a Pipeline to run it in this process"
        )
    return Address.parse(address)


def encode_params(params: Mapping[str, Any] | None) -> str:
    text = json_text(params or {}, "params")
    if len(text) > MAX_PARAMS_BYTES:
        raise ConfigError(f"params take {len(text)} bytes as JSON, past the limit of {MAX_PARAMS_BYTES}")
    return text


def checked_pipeline(pipeline: object, service: str | None, params: Mapping[str, Any] | None) -> Pipeline:
    if not isinstance(pipeline, Pipeline):
        hint = "call it first" if callable(pipeline) else "wrap a dataset in feedline.source(...)"
        raise ConfigError(f"Loader takes a Pipeline or a name, not a {type(pipeline).__qualname__}; {hint}")
    if service or params:
        raise ConfigError(
            "a Pipeline object runs in this process, since readers never send code, so it takes no service "
            "or params; to read from a service, pass the name that the service offers it under"
        )
    return pipeline
