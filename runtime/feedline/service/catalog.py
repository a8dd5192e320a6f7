"""The pipelines that a worker offers: those in its own configuration, and no others."""

import functools
import logging
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.pipeline.costs import CostModel, Sampling
from feedline.pipeline.entrypoint import Entrypoint
from feedline.pipeline.executor import Executor
from feedline.profiler.debugger import Publisher
from feedline.profiler.tensors import StepRecording
from feedline.wire import data_pb2 as data
from feedline.wire.messages import json_object

log = logging.getLogger(__name__)

CACHED_PIPELINES = 8


class Offer(NamedTuple):
    executor: Executor
    code_version: str


class Catalog:
    """Builds what it can at once, so that a broken pipeline stops the worker before a reader needs it."""

    def __init__(self, config: data.ProcessConfig, device: str) -> None:
        self._config = config
        self._device = device
        self._entrypoints = {
            name: Entrypoint(spec.entrypoint, json_object(spec.args, "args"))
            for name, spec in sorted(config.pipelines.items())
        }
        sampling = Sampling(config.measure_every, config.measure_after)
        self.models = {name: CostModel(sampling) for name in self._entrypoints}
        """One for each name, whatever the params."""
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
        entrypoint, config = self._entrypoints[name], self._config
        pipeline = entrypoint.build(json_object(params, "params"))
        debugger = None
        if config.debug_urls:
            debugger = Publisher(name, self._device, config.debug_urls, config.debug_watch)
            if not StepRecording(pipeline.stage_names, config.debug_watch).watched:
                log.warning("--debug-watch matches no stage of %s: %s", name, ", ".join(pipeline.stage_names))
        return Offer(Executor(pipeline, self.models[name], debugger), entrypoint.code_version(pipeline))
