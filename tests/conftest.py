import gc
import inspect
import logging
import os
import re
import signal

import pytest

# The tests start many processes, and each would otherwise compile all its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores SIGINT, and so would the processes that tests press Ctrl-C in.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These take longest. They start first, so that no xdist worker is left alone with one at the end.
LONG_FILES = (
    "tests/chaos/test_chaos.py",
    "tests/chaos/test_three_nodes.py",
    "tests/chaos/test_restarts.py",
    "tests/toolbus/cli/test_calls.py",
    "tests/chaos/",
    "tests/compose/",
    "tests/toolbus/console/",
    "tests/bridge/",
    "tests/actors/flows/",
    "tests/actors/artifacts/",
    "tests/toolbus/",
    "tests/docs/",
    "tests/promises/",
    "tests/actors/",
)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


class _Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.lines = []

    def emit(self, record):
        self.lines.append(f"{record.name}: {self.format(record)}")


@pytest.fixture(autouse=True)
def no_unexpected_errors(request):
    """Fails a test in whose process an error is logged, since actors log what they cannot raise.

    A test that causes one on purpose names it: `@pytest.mark.logs_error("regular expression")`.
    """
    errors = _Errors()
    logging.getLogger().addHandler(errors)
    yield
    logging.getLogger().removeHandler(errors)
    expected = [pattern for mark in request.node.iter_markers("logs_error") for pattern in mark.args]
    if unexpected := [line for line in errors.lines if not any(re.search(pattern, line) for pattern in expected)]:
        pytest.fail("\n".join([f"Unexpected error in the log: {unexpected[0]}", *unexpected[1:5]]), pytrace=False)


def pytest_configure(config):
    config.addinivalue_line("markers", "logs_error(*patterns): errors that this test may log")


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((place for place, start in enumerate(LONG_FILES) if item.nodeid.startswith(start)), len(LONG_FILES))

    items.sort(key=rank)


def pytest_collection_finish():
    # Otherwise each full collection walks all the SDKs that the tests have imported.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj):
    if inspect.iscoroutinefunction(obj):
        pytest.mark.anyio(obj)
