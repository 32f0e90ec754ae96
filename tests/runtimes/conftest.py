import multiprocessing

import pytest
from helpers import TESTS
from services import all_services


@pytest.fixture
def make(request, store, api):
    service_class, name = request.param
    if service_class.ALWAYS_STREAMS and request.node.callspec.params.get("stream") is False:
        pytest.skip("this runtime always streams, so the streamed case is the same")
    return lambda target=store, **options: service_class(target, api.url, name, **options)


@pytest.fixture
def processes(monkeypatch):
    """These processes start quickly, since they are forked from one that has imported every runtime."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support"))  # Python 3.11 preloads without this process's `sys.path`
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([service.__module__ for service in all_services()])
    return context
