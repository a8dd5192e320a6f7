"""The global generators of `random`, NumPy and PyTorch, lent to user code and then handed back."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from feedline.pipeline.keys import global_seeds

T = TypeVar("T")

# The generators belong to the whole process, so pipelines on two threads must take turns.
_lock = threading.RLock()


def _torch_generator() -> Any:
    # Not torch.manual_seed, which would also reseed the trainer's GPUs.
    return getattr(sys.modules.get("torch"), "default_generator", None)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the generators back as they were when the block ends."""
    with _lock:
        torch = _torch_generator()
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        torch_state = torch.get_state() if torch else None
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if torch:
                torch.set_state(torch_state)


def call_seeded(row_key: tuple[int, ...], function: Callable[..., T], *args: Any) -> T:
    """Call `function` with the global generators seeded from `row_key`."""
    python_seed, numpy_seed, torch_seed = global_seeds(row_key)
    random.seed(python_seed)
    np.random.seed([numpy_seed & 0xFFFFFFFF, numpy_seed >> 32])
    if torch := _torch_generator():
        torch.manual_seed(torch_seed)
    return function(*args)


def repeatably(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and again if it was the first to import PyTorch, which then ran unseeded."""
    had_torch = _torch_generator() is not None
    result = function(*args)
    return result if had_torch or _torch_generator() is None else function(*args)
