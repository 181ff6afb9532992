"""Connecting with the core's credentials, for the commands that look after the store."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from toolbus.cli.options import CONNECT_WITHIN
from toolbus_actors.runtime.credentials import Credentials, load_credentials
from toolbus_actors.runtime.link import Link, open_link
from toolbus_contracts.errors import ConfigError


def core_credentials(url: str | None, creds: Path | None) -> Credentials:
    credentials = load_credentials("core", url, creds)
    if not credentials.core:
        raise ConfigError(f"This needs the core's credentials (creds/core.json), not those of {credentials.user!r}.")
    return credentials


def core_link(credentials: Credentials, command: str) -> AbstractAsyncContextManager[Link]:
    return open_link(credentials, f"toolbus {command}", patience=CONNECT_WITHIN)
