"""The versions of nats-server that the tests need. `python -m tests.servers` fetches those that are missing."""

from toolbus.deploy.binary import OLDEST, cache_dir, find_server, identify
from toolbus.deploy.fetch import fetch_release, fetch_with_apt, is_debian
from toolbus.deploy.files import locked, make_private_folder


def oldest_server():
    """A 2.10, for the tests of what works on it and what is refused."""
    path = cache_dir() / "2.10" / "nats-server"
    make_private_folder(path.parent)
    with locked(path.with_name("fetch.lock"), patience=900, busy="Another process is fetching nats-server 2.10."):
        if identify(path) is None:
            if is_debian():
                fetch_with_apt(path, "trixie")
            else:
                fetch_release(path, "2.10.27")
    server = identify(path)
    assert server.version[:2] == OLDEST[:2], server
    return server


if __name__ == "__main__":
    print(find_server(), "and", oldest_server())
