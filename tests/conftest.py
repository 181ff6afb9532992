import inspect

import pytest


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj):
    if inspect.iscoroutinefunction(obj):
        pytest.mark.anyio(obj)
