"""Fixtures that give a test CuPy: the real one where there is a GPU, and always the simulated one."""

import functools
import importlib.util
import sys
from pathlib import Path

import pytest

from feedline.devices import lookup
from feedline.devices.cupy_backend import load_cupy
from feedline.errors import DeviceError

SIMULATOR = Path(__file__).with_name("simulated_gpu")


def load_simulator():
    spec = importlib.util.spec_from_file_location("cupy", SIMULATOR / "cupy.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def simulated_cupy(monkeypatch):
    """In this process, and in the workers of a LocalService that the test starts."""
    monkeypatch.setitem(sys.modules, "cupy", load_simulator())
    monkeypatch.syspath_prepend(SIMULATOR)
    monkeypatch.setattr(lookup, "_open_gpu", functools.cache(lookup._open_gpu.__wrapped__))
    return sys.modules["cupy"]


@pytest.fixture
def real_cupy():
    try:
        return load_cupy()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["simulated_cupy", pytest.param("real_cupy", marks=pytest.mark.gpu)])
def cupy(request):
    return request.getfixturevalue(request.param)
