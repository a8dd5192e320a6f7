"""Finds the function behind MODULE:FUNCTION, and calls it to get a pipeline."""

import functools
import hashlib
import importlib
import inspect
import json
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.errors import ConfigError, PipelineError
from feedline.pipeline.arguments import split_entrypoint
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.failures import USER_FAILURES
from feedline.pipeline.seeding import borrowed_generators, seed_generators


def load_pipeline(
    entrypoint: str, *, args: Mapping[str, Any] | None = None, params: Mapping[str, Any] | None = None
) -> Pipeline:
    """The pipeline that a worker builds from `MODULE:FUNCTION`, with the global generators seeded alike."""
    return Entrypoint(entrypoint, args or {}).build(params or {})


class Entrypoint:
    """A pipeline function and the arguments that the service pins for it."""

    def __init__(self, spec: str, args: Mapping[str, Any]) -> None:
        self.spec = spec
        self._args = dict(args)
        self._function = _import_function(spec)
        signature = inspect.signature(self._function)
        try:
            signature.bind_partial(**args)
        except TypeError as error:
            raise ConfigError(f"{spec}{signature} cannot take the service's args: {error}") from None

        free = [parameter for parameter in signature.parameters.values() if parameter.name not in args]
        self._settable = [parameter.name for parameter in free if parameter.kind is parameter.KEYWORD_ONLY]
        self.required_params = [
            parameter.name
            for parameter in free
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if unreachable := [name for name in self.required_params if name not in self._settable]:
            raise ConfigError(
                f"{spec} needs {', '.join(unreachable)}: give it in the service's args, "
                "or make it keyword-only so that readers can set it"
            )

    def build(self, params: Mapping[str, Any]) -> Pipeline:
        self._check(params)
        try:
            # Seeded, so that an unseeded random split still comes out the same on every worker.
            with borrowed_generators():
                seed_generators(())
                pipeline = self._function(**self._args, **params)
        except USER_FAILURES as error:
            raise _failure(f"calling {self.spec}", error) from None
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(
                f"{self.spec} must return a Pipeline, but returned {type(pipeline).__qualname__}"
            )
        return pipeline

    def code_version(self, pipeline: Pipeline) -> str:
        """A digest of the args and of the files that define the entrypoint, the dataset and the stages."""
        digest = hashlib.sha256(json.dumps(self._args).encode())
        for code in (self._function, *pipeline.definitions):
            with suppress(TypeError, OSError):  # built-ins have no file
                digest.update(Path(inspect.getfile(code)).read_bytes())
        return digest.hexdigest()[:12]

    def _check(self, params: Mapping[str, Any]) -> None:
        for name in params:
            if name in self._args:
                raise ConfigError(f"the service pins {name!r} of {self.spec}, so params cannot set it")
            if name not in self._settable:
                allowed = ", ".join(self._settable) or "there are none"
                raise ConfigError(
                    f"params can set only the keyword-only parameters of {self.spec} ({allowed}), "
                    f"not {name!r}"
                )
        if missing := [name for name in self.required_params if name not in params]:
            raise ConfigError(f"{self.spec} needs {', '.join(missing)} in the Loader's params")


def _import_function(spec: str) -> Callable[..., Any]:
    module, name = split_entrypoint(spec)
    try:
        with borrowed_generators():
            seed_generators(())
            imported = importlib.import_module(module)
        function: object = functools.reduce(getattr, name.split("."), imported)
    except USER_FAILURES as error:
        raise _failure(f"importing {spec}", error) from None
    if not callable(function):
        raise ConfigError(
            f"{spec} must be a function that returns a Pipeline, not a {type(function).__name__}"
        )
    return function


def _failure(action: str, error: BaseException) -> PipelineError:
    trace = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen")
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(ours)]
    text = "".join(trace.format()) if trace.stack or isinstance(error, SyntaxError) else ""
    return PipelineError(f"{action} failed: {type(error).__name__}: {error}", traceback=text)
