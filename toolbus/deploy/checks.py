"""Whether the servers behind a connection can keep toolbus's promises."""

from typing import Any

from toolbus.deploy.binary import OLDEST
from toolbus_actors.runtime.handshake import ServerInfo
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.servers import SERVER_REPORTS, server_reports

SHOW_OR_VOUCH = (
    f"Import the service {SERVER_REPORTS} from the system account, as `toolbus init` does. "
    "Or see that each server has `sync_interval: always`, and set TOOLBUS_TRUST_FLUSHING=true."
)


async def server_problem(link: Link, *, trust_unknown: bool = False) -> str | None:
    """Why these servers are unfit for production, in one line; None if every server that is up is fit.

    `link` is the core's. With `trust_unknown`, servers that do not show their settings are taken to flush each write.
    """
    reports = await server_reports(link)
    for version in sorted({link.connection.info.version, *(report["version"] for report in reports)}):
        if problem := version_problem(version, clustered=link.connection.clustered):
            return problem
    return flush_problem(reports, trust_unknown=trust_unknown)


def version_problem(text: str, *, clustered: bool) -> str | None:
    """Which promise this release of nats-server can break, and what to use in its place."""
    version = ServerInfo(version=text).release
    if version < OLDEST:
        return f"nats-server {text} cannot flush each write to disk. Use 2.15 or later."
    # They send a message's trace to any subject that its sender names, the journal's included.
    if (2, 11, 0) <= version < (2, 11, 15) or (2, 12, 0) <= version < (2, 12, 6):
        return (
            f"nats-server {text} lets any user make it publish past that user's permissions (CVE-2026-33249). "
            "Use 2.15 or later."
        )
    # A node with an empty disk can vote a node that is behind into the lead (nats-server#7038).
    if clustered and version < (2, 12, 0):
        return (
            f"A cluster of nats-server {text} can lose acknowledged writes when a node loses its disk, so a call could "
            "run twice. Upgrade its nodes to 2.15 or later, one at a time."
        )
    return None


def flush_problem(reports: list[dict[str, Any]], *, trust_unknown: bool = False) -> str | None:
    """Why a power cut could lose an accepted call on the servers that gave these reports."""
    if not reports and not trust_unknown:
        return f"Cannot tell whether nats-server flushes each write to disk. {SHOW_OR_VOUCH}"
    for report in reports:
        config = report.get("jetstream", {}).get("config")
        if config is not None and not config.get("sync_always"):
            return (
                f"The nats-server {report.get('server_name')!r} does not flush each write to disk. "
                "Put `sync_interval: always` in the jetstream block of its config, and restart it."
            )
    return None
