import socket

import anyio
import pytest

import toolbus


@pytest.fixture
def dead_url():
    """Bound, so that nothing else takes the port, but refusing."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"nats://127.0.0.1:{bound.getsockname()[1]}"


async def test_even_a_hurried_client_tries_every_node_before_it_gives_up(testbed, dead_url):
    credentials = testbed.server.credentials("app")
    # The order of the nodes is random.
    for _ in range(12):
        async with toolbus.connect(f"{dead_url},{testbed.server.url}", credentials, connect_within=0):
            pass
    with anyio.fail_after(8), pytest.raises(toolbus.BusUnavailable, match="Is the bus running"):
        async with toolbus.connect(dead_url, credentials, connect_within=0):
            pass
