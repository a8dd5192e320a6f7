"""The pipelines that a worker offers: those in its own configuration, and no others."""

import logging
from collections import OrderedDict
from dataclasses import dataclass

from feedline.errors import ConfigError, UnavailableError
from feedline.pipeline.costs import CostModel, Sampling
from feedline.pipeline.entrypoint import Entrypoint
from feedline.pipeline.executor import Executor
from feedline.profiler.debugger import Publisher
from feedline.profiler.tensors import StepRecording
from feedline.wire import data_pb2 as data
from feedline.wire.frames import MAX_PARAMS_BYTES
from feedline.wire.messages import json_object

log = logging.getLogger(__name__)

MAX_OPEN_PIPELINES = 256
"""With different params, and each with a reader."""
CACHED_PIPELINES = 8
"""With no reader."""


@dataclass(eq=False)
class Offer:
    key: tuple[str, str]
    executor: Executor
    code_version: str
    readers: int = 0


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
        self._open: dict[tuple[str, str], Offer] = {}
        self._cached: OrderedDict[tuple[str, str], Offer] = OrderedDict()  # the longest unused first

    def open(self, name: str, params: str) -> Offer:
        """The caller must `release` it."""
        if name not in self._entrypoints:
            raise ConfigError(
                f"no pipeline is named {name[:80]!r}; this worker offers: {', '.join(self._entrypoints)}"
            )
        if params == "{}" and name in self._defaults:
            return self._defaults[name]
        if len(params) > MAX_PARAMS_BYTES:
            raise ConfigError(
                f"params take {len(params)} bytes as JSON, past the limit of {MAX_PARAMS_BYTES}"
            )
        key = name, params
        if key not in self._open:
            if len(self._open) >= MAX_OPEN_PIPELINES:
                raise UnavailableError(f"this process has readers for {MAX_OPEN_PIPELINES} other params")
            self._open[key] = self._cached.pop(key) if key in self._cached else self._build(name, params)
        self._open[key].readers += 1
        return self._open[key]

    def release(self, offer: Offer) -> None:
        if offer.key not in self._open:  # a default, which stays
            return
        offer.readers -= 1
        if not offer.readers:
            self._cached[offer.key] = self._open.pop(offer.key)
            if len(self._cached) > CACHED_PIPELINES:
                self._cached.popitem(last=False)

    def _build(self, name: str, params: str) -> Offer:
        entrypoint, config = self._entrypoints[name], self._config
        pipeline = entrypoint.build(json_object(params, "params"))
        debugger = None
        if config.debug_urls:
            debugger = Publisher(name, self._device, config.debug_urls, config.debug_watch)
            if not StepRecording(pipeline.stage_names, config.debug_watch).watched:
                log.warning("--debug-watch matches no stage of %s: %s", name, ", ".join(pipeline.stage_names))
        executor = Executor(pipeline, self.models[name], debugger)
        return Offer((name, params), executor, entrypoint.code_version(pipeline))
