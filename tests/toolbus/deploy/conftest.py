from contextlib import ExitStack

import pytest

from toolbus.deploy.binary import find_server
from toolbus.deploy.process import NatsProcess


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def binary():
    return find_server()


@pytest.fixture
def run(binary):
    """Starts a deployment's servers, and stops them after the test."""
    with ExitStack() as stack:

        def start(deployment):
            processes = [NatsProcess(binary, path, path.with_name("log")) for path in deployment.config_paths]
            for process in processes:
                stack.callback(process.kill)
                process.start()
            return processes

        yield start
