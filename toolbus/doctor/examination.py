"""Asking a bus all that the checks need to know."""

import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import anyio
from msgspec.structs import replace

from toolbus import jetstream
from toolbus.core import ACTORS
from toolbus.deploy.replicas import replication
from toolbus.doctor import access, actors, servers
from toolbus.doctor.findings import Finding, problem
from toolbus.presence import Presence, find_actors, skew
from toolbus_actors.authorizer.announcing import is_policy_required
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.servers import server_reports
from toolbus_contracts.errors import ToolbusError
from toolbus_contracts.queries import Status, ToolInfo
from toolbus_contracts.settings import Settings

_PATIENCE = 5
_REPORTS_WITHIN = 4


async def examine(link: Link, credential_files: list[Path], settings: Settings) -> list[Finding]:
    """`link` is the core's. Nothing is changed, and no tool is called."""
    asked_at = time.time()
    reports = await server_reports(link)
    answered_at = time.time()
    present = await find_actors(link, ACTORS)
    skews = {
        f"the server {each['server_name']}": skew(
            datetime.fromisoformat(each["now"]).timestamp(), asked_at, answered_at
        )
        for each in reports
    }
    for presence in present.values():
        skews |= {f"the {copy.alive.actor} {copy.alive.instance}": copy.skew for copy in presence.copies}
    findings = [
        *servers.check_versions(
            {each["version"] for each in reports} or {link.connection.info.version}, clustered=link.connection.clustered
        ),
        *servers.check_flushing(reports, trusted=settings.trust_flushing),
        *await _store(link),
        *access.check_doors(link.credentials, reports, credential_files),
        *[each async for each in access.check_users(link.credentials, credential_files)],
        actors.check_clocks(skews),
        *actors.check_actors(present),
        *actors.check_policies(present["authorizer"], required=await _needs_a_policy(link, present["executor"])),
    ]
    if present["router"].copies and any(copy.alive.leading for copy in present["executor"].copies):
        findings += await _work(link.credentials)
    return findings


async def _needs_a_policy(link: Link, executors: Presence) -> bool:
    # If none leads or answers, other checks say so.
    with suppress(ToolbusError):
        return any(copy.alive.leading for copy in executors.copies) and await is_policy_required(link, _PATIENCE)
    return False


async def _store(link: Link) -> list[Finding]:
    try:
        streams = await jetstream.own_streams(link, _PATIENCE)
        replicated = {name: await replication(link, info) for name, info in streams.items()}
    except ToolbusError as error:
        return [problem("journal", str(error), "Start the nodes that are down, and see their logs.")]
    return list(servers.check_streams(streams, replicated, clustered=link.connection.clustered))


async def _work(core: Credentials) -> list[Finding]:
    # The core may use any subject, an operator's included.
    operator = replace(core, operator="doctor")
    try:
        async with connect(",".join(core.urls), operator, settings=Settings(unavailable_after=_PATIENCE)) as bus:
            tools, status = await _once_workers_have_reported(bus)
            return [*actors.check_tools(tools), *actors.check_status(status)]
    except ToolbusError as error:
        return [problem("actors", f"The executor gives no status. {error}", "See its log.")]


async def _once_workers_have_reported(bus: Bus) -> tuple[list[ToolInfo], Status]:
    """After its start or a change of leader, a live worker needs a moment to say all that it has."""
    give_up = time.monotonic() + _REPORTS_WITHIN
    while True:
        tools, status = await bus.tools(), await bus.status()
        lacking = {each.worker for each in tools if not each.copies}
        lacking |= {each.worker for each in status.handlers if not each.copies}
        if lacking.isdisjoint(each.worker for each in status.workers) or time.monotonic() > give_up:
            return tools, status
        await anyio.sleep(0.2)
