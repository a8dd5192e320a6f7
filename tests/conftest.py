import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "feedline", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("feedline")

# On any other platform, JAX may look for a cloud's metadata server.
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(autouse=True)
def _no_outer_job(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "FEEDLINE_RANK", "FEEDLINE_WORLD_SIZE", "FEEDLINE_SERVICE"):
        monkeypatch.delenv(name, raising=False)
