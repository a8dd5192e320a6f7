from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import feedline as fl
from tests.support import pipelines
from tests.support.servers import Servers

OFFERED = "noisy counting pixels varied growing reused_buffer failing whose listed needs_params random_split"


@pytest.fixture(scope="session")
def service():
    """Shared, so tests must leave its workers alive."""
    with fl.LocalService(pipelines.entrypoints(*OFFERED.split()), workers=2) as service:
        yield service


@pytest.fixture
def servers(tmp_path):
    servers = Servers(tmp_path)
    try:
        servers.start_dispatcher()
        yield servers
    finally:
        servers.close()


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(params=["in process", "tcp", "auto"])
def load(request):
    """Makes loaders over a test pipeline, in each of the three ways that steps can travel."""
    with ExitStack() as loaders:

        def load(name, params=None, **options):
            if request.param == "in process":
                return loaders.enter_context(fl.Loader(getattr(pipelines, name)(**params or {}), **options))
            address = request.getfixturevalue("service").address
            return loaders.enter_context(
                fl.Loader(
                    name, service=address, params=params, transport=request.param, timeout=60, **options
                )
            )

        yield load
