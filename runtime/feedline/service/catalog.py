"""The pipelines that a worker offers: those in its own configuration, and no others."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.errors import ConfigError
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.entrypoint import Entrypoint, split_entrypoint
from feedline.wire import data_pb2 as data
from feedline.wire.messages import json_object, json_text

CACHED_PIPELINES = 8

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")

PipelineSpecs = Mapping[str, data.ProcessConfig.Pipeline]


def pipeline_specs(entrypoints: Mapping[str, str], args: Mapping[str, Mapping[str, Any]]) -> PipelineSpecs:
    """Check all that can be checked without importing the user's code."""
    if not entrypoints:
        raise ConfigError("a service needs at least one pipeline")
    for name, entrypoint in entrypoints.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(f"a pipeline's name is up to 63 letters, digits and _ . -, unlike {name!r}")
        if not isinstance(entrypoint, str):
            raise ConfigError(f'workers import pipelines by name: give {name!r} as "MODULE:FUNCTION"')
        split_entrypoint(entrypoint)
    if unknown := args.keys() - entrypoints.keys():
        raise ConfigError(
            f"there are args for {min(unknown)!r}, but the pipelines are: {', '.join(entrypoints)}"
        )
    return {
        name: data.ProcessConfig.Pipeline(
            entrypoint=spec, args=json_text(args.get(name, {}), f"{name}'s args")
        )
        for name, spec in entrypoints.items()
    }


class Offer(NamedTuple):
    pipeline: Pipeline
    code_version: str


class Catalog:
    """Builds what it can at once, so that a broken pipeline stops the worker before a reader needs it."""

    def __init__(self, specs: PipelineSpecs) -> None:
        self._entrypoints = {
            name: Entrypoint(spec.entrypoint, json_object(spec.args, "args"))
            for name, spec in sorted(specs.items())
        }
        self._defaults = {
            name: self._build(name, "{}")
            for name, entry in self._entrypoints.items()
            if not entry.required_params
        }
        self._build_cached = functools.lru_cache(CACHED_PIPELINES)(self._build)

    def open(self, name: str, params: str) -> Offer:
        if name not in self._entrypoints:
            raise ConfigError(
                f"no pipeline is named {name!r}; this worker offers: {', '.join(self._entrypoints)}"
            )
        if params == "{}" and name in self._defaults:
            return self._defaults[name]
        return self._build_cached(name, params)

    def _build(self, name: str, params: str) -> Offer:
        entrypoint = self._entrypoints[name]
        pipeline = entrypoint.build(json_object(params, "params"))
        return Offer(pipeline, entrypoint.code_version(pipeline))
