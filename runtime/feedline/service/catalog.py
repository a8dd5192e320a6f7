"""The pipelines that a worker offers: those in its own configuration, and no others."""

import functools
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.entrypoint import Entrypoint
from feedline.service.specs import PipelineSpecs
from feedline.wire.messages import json_object

CACHED_PIPELINES = 8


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
