"""Whether the servers behind a connection can keep toolbus's promises."""

from typing import Any

import msgspec

from toolbus.deploy.binary import FLUSHES_SINCE, Version
from toolbus.deploy.config import SERVER_REPORTS
from toolbus_actors.runtime.link import Link

_FIRST_REPORT_SECONDS = 5
_OTHER_REPORTS_SECONDS = 1


async def server_problem(link: Link, *, trust_unknown: bool = False) -> str | None:
    """Why these servers are unfit for production, in one line; None if they are fit."""
    return permission_problem(link.connection.info.release) or await flush_problem(link, trust_unknown=trust_unknown)


def permission_problem(version: Version) -> str | None:
    """These releases send a message's trace to any subject that its sender names, the journal's included."""
    if (2, 11, 0) <= version < (2, 11, 15) or (2, 12, 0) <= version < (2, 12, 6):
        return (
            f"nats-server {'.'.join(map(str, version))} lets any user make it publish past that user's permissions "
            "(CVE-2026-33249). Use 2.10, 2.11.15 or later in 2.11, or 2.12.6 or later."
        )
    return None


async def flush_problem(link: Link, *, trust_unknown: bool = False) -> str | None:
    """Why a power cut could lose an accepted call, in one line; None if every server that is up flushes each write.

    `link` is the core's. With `trust_unknown`, a recent server that does not show its settings passes.
    """
    if (version := link.connection.info.release) < FLUSHES_SINCE:
        return f"nats-server {version[0]}.{version[1]} cannot flush each write to disk. Use 2.10 or later."
    reports = await server_reports(link)
    if not reports and not trust_unknown:
        return (
            "Cannot tell whether nats-server flushes each write to disk. Use a config from `toolbus init`, "
            f"or import the service {SERVER_REPORTS} from the system account as that config does."
        )
    for report in reports:
        config = report.get("jetstream", {}).get("config")
        if config is not None and not config.get("sync_always"):
            return (
                f"The nats-server {report.get('server_name')!r} does not flush each write to disk. "
                "Put `sync_interval: always` in the jetstream block of its config (2.10 or later), and restart it."
            )
    return None


async def server_reports(link: Link) -> list[dict[str, Any]]:
    """The VARZ report of each server that answers, for the core or the system user."""
    reports: list[dict[str, Any]] = []
    with link.exchange() as exchange:
        exchange.send(SERVER_REPORTS, b"")
        while data := await exchange.receive(_OTHER_REPORTS_SECONDS if reports else _FIRST_REPORT_SECONDS):
            report = msgspec.json.decode(data).get("data", {})
            reports.append(report)
            if len(reports) >= report.get("jetstream", {}).get("meta", {}).get("cluster_size", 1):
                break
    return reports
