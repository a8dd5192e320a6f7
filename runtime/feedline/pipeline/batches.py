"""Collates one block of rows, and applies the stages that follow `batch`."""

from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.devices.cupy_backend import CupyDevice
from feedline.devices.lookup import find_device
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.collate import collate
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.keys import gpu_seed
from feedline.pipeline.nest import FieldError, detach, to_plain
from feedline.pipeline.observer import COLLATE, Observer
from feedline.pipeline.seeding import seed_generators
from feedline.pipeline.stages import Stage


class BatchFunction:
    def __init__(self, pipeline: Pipeline) -> None:
        assert pipeline.batching is not None
        self._collate, self._mask = pipeline.batching.collate, pipeline.batching.mask
        self._stages = pipeline.batch_stages
        self._pure = all(stage.pure for stage in (*self._stages, self._collate) if stage)

    def compute(
        self,
        records: list[Any] | Callable[[], Any],
        valid: NDArray[np.bool_],
        key: tuple[int, ...],
        observer: Observer | None,
        where: Callable[[], str],
    ) -> Any:
        """`records` may be a function that gathers what the default collate would make."""
        name = self._collate.name if self._collate else COLLATE
        if not self._pure:
            seed_generators(key)
        try:
            if self._collate:
                data = self._collate.apply(records, key)
            else:
                data = records() if callable(records) else collate(records)
                data = detach(data) if self._stages else data
            if self._mask:
                add_mask(data, self._mask, valid.copy())
            if observer:
                observer.passed(name, data)
            if not self._pure:
                self._seed_gpus(key)
            for stage in self._stages:
                name = stage.name
                data = _apply_on_gpu(stage, data, key, observer) if stage.gpu else stage.apply(data, key)
                if observer:
                    observer.passed(name, data)
            return to_plain(data)
        except USER_FAILURES as error:
            raise stage_failure(error, name, where=where()) from error

    def _seed_gpus(self, key: tuple[int, ...]) -> None:
        drawing = (stage for stage in self._stages if stage.gpu and not stage.pure)
        for index, gpu in enumerate(dict.fromkeys(map(_gpu_of, drawing))):
            gpu.seed(gpu_seed(index, key))


def add_mask(data: Any, field: str, valid: NDArray[np.bool_]) -> None:
    if not isinstance(data, MutableMapping):
        raise TypeError(
            f"mask={field!r} needs a batch that is a dict; map each record to a dict, "
            "or read the marks from loader.steps()"
        )
    if field in data:
        raise FieldError((field,), "is already in the batch; give the mask another name")
    data[field] = valid


def _gpu_of(stage: Stage) -> CupyDevice:
    gpu = find_device(stage.gpu)
    assert isinstance(gpu, CupyDevice)
    return gpu


def _apply_on_gpu(stage: Stage, data: Any, key: tuple[int, ...], observer: Observer | None) -> Any:
    gpu = _gpu_of(stage)
    # Timing makes the stage wait for its kernels, so only a watched step pays for it.
    with gpu.running(seeded=not stage.pure, timed=observer is not None) as timing:
        data = stage.apply(data, key)
    if observer:
        observer.ran_on_gpu(stage.name, str(gpu.name), timing[0])
    return data
