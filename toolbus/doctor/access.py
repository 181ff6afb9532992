"""Checks of who can do what on the bus."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from toolbus.deploy.deployment import PLAN_FILE, Deployment
from toolbus.deploy.nodes import is_loopback
from toolbus.doctor.findings import Finding, listed, ok, problem, warning
from toolbus_actors.runtime.credentials import Credentials, load_credentials
from toolbus_actors.runtime.jetstream import Json
from toolbus_actors.runtime.link import Link, open_link
from toolbus_contracts import subjects
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden
from toolbus_contracts.subjects import Peer

_CHECK = "permissions"
_REFUSAL_SECONDS = 0.2
_NOBODY = "toolbus-doctor-nobody"
# Each is sent an empty message, which changes nothing even where it gets through.
_CLOSED_DOORS = {
    "use JetStream": "$JS.API.INFO",
    "reach the core directly": subjects.LEADER,
    "pose as another app": subjects.request(Peer("app", _NOBODY)),
    "pose as another operator": subjects.request(Peer("operator", _NOBODY)),
}


def check_doors(core: Credentials, reports: list[Json], files: list[Path]) -> Iterator[Finding]:
    if unguarded := [each["server_name"] for each in reports if not each.get("auth_required")]:
        found = f"Anyone can connect to {listed(unguarded)} without a password."
        yield problem(_CHECK, found, "Use a config from `toolbus init`.")
    hosts = [urlsplit(url if "//" in url else f"//{url}").hostname or "" for url in core.urls]
    encrypted = core.tls_ca or all(url.startswith("tls://") for url in core.urls)
    if not (
        all(map(is_loopback, hosts)) or encrypted or (reports and all(each.get("tls_required") for each in reports))
    ):
        found = "Passwords and calls cross the network unencrypted."
        yield warning(_CHECK, found, "Unless that network is private, make the deployment with `toolbus init --tls`.")
    secrets = dict.fromkeys(each for path in files for each in _with_secrets(core, path))
    if exposed := [str(path) for path in secrets if _others_can_read(path)]:
        yield warning(_CHECK, f"Every user of this machine can read {listed(exposed)}.", "Run `chmod 600` on each.")


def deployment_of(credentials: Path) -> Deployment | None:
    """The one whose folder holds this file, if its plan can be read."""
    with suppress(ConfigError):
        return Deployment.open(credentials.absolute().parent.parent)
    return None


def _with_secrets(core: Credentials, credentials: Path) -> Iterator[Path]:
    """A credentials file or else the key that it names, and the files of its deployment that hold every password."""
    key_file = None
    # `check_users` reports a file that cannot be read.
    with suppress(ConfigError):
        key_file = load_credentials("core", ",".join(core.urls), credentials).key_file
    if deployment := deployment_of(credentials):
        yield deployment.folder / PLAN_FILE
        yield from (path for config in deployment.config_paths for path in (config, config.with_name("key.pem")))
    yield Path(key_file or credentials)


def _others_can_read(path: Path) -> bool:
    if not os.path.exists(path):
        return False
    return bool(path.stat().st_mode & 0o004) and all(each.stat().st_mode & 0o001 for each in path.resolve().parents)


async def check_users(core: Credentials, files: list[Path]) -> AsyncIterator[Finding]:
    """Signs in as each user, and tries what only the core may do."""
    confined: list[str] = []
    tried = False
    for path in files:
        try:
            user = load_credentials("app", ",".join(core.urls), path)
        except ConfigError as error:
            yield warning(_CHECK, str(error), "Mend it. In a deployment, delete it and run `toolbus init` again.")
            continue
        if user.core or (peer := _own_peer(user)) is None:
            continue
        tried = True
        try:
            async with open_link(user, "toolbus doctor", [peer], patience=0) as link:
                allowed = [what for what, subject in _CLOSED_DOORS.items() if await _may_send(link, peer, subject)]
        except (ConfigError, BusUnavailable) as error:
            advice = "If this user is new, give each server its new config and send it SIGHUP."
            yield warning(_CHECK, f"{path} does not work. {error}", advice)
            continue
        if allowed:
            advice = "Give the servers the permissions that `toolbus init` writes, or `toolbus permissions` prints."
            yield problem(_CHECK, f"The user {user.user} can {', and '.join(allowed)}.", advice)
        else:
            confined.append(user.user)
    if confined:
        yield ok(_CHECK, f"{listed(confined)} cannot reach JetStream or the core, or pose as another app or operator.")
    if not tried:
        advice = "Name their credentials with --user FILE."
        yield warning(_CHECK, "The rights of apps, workers and operators were not checked.", advice)


def _own_peer(user: Credentials) -> Peer | None:
    if user.app:
        return Peer("app", user.app)
    if user.approves:
        return Peer("approver", f"{user.user}@{user.approves}")
    if user.operator:
        return Peer("operator", user.operator)
    return Peer("worker", _NOBODY if user.worker == "*" else user.worker) if user.worker else None


async def _may_send(link: Link, peer: Peer, subject: str) -> bool:
    with link.exchange(peer) as exchange:
        exchange.send(subject, b"")
        try:
            await exchange.receive(_REFUSAL_SECONDS)
            # However slow the server is, its refusal comes before its answer to this.
            await link.settle()
            await exchange.receive(_REFUSAL_SECONDS)
        except Forbidden:
            return False
    return True
