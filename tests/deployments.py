"""Adding one user to a deployment, as `toolbus init` would, and having a running server take the change."""

import os
import signal

from tests.kit import block_until
from toolbus.deploy import users


def _added(deployment, user):
    deployment.change_users(add=[user])
    return deployment.credentials(user.name)


def add_app(deployment, name, approver=False):
    return _added(deployment, users.app(name, approver))


def add_worker(deployment, name, tools=(), events=(), calls=()):
    return _added(deployment, users.worker(name, tools, events, calls))


def add_operator(deployment, name):
    return _added(deployment, users.operator(name))


def add_bridge(deployment, name="bridge", tools=(), app=None):
    return _added(deployment, users.bridge(name, tools, app))


def reload_server(process):
    """Returns once the server has put its config file in force."""
    start = process.log.stat().st_size
    os.kill(process.pid, signal.SIGHUP)

    def has_reloaded():
        said = process.log.read_bytes()[start:].decode(errors="replace")
        assert "Failed to reload" not in said, said
        return "Reloaded server configuration" in said

    block_until(has_reloaded)
