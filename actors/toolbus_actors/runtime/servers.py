"""What the NATS servers say of their own set-up."""

from contextlib import suppress

import msgspec

from toolbus_actors.runtime.jetstream import JetStream, Json
from toolbus_actors.runtime.link import Link
from toolbus_contracts.errors import Forbidden

# The core imports this one service from the system account, to check that every server flushes each write.
SERVER_REPORTS = "$SYS.REQ.SERVER.PING.VARZ"

_FIRST_REPORT_SECONDS = 5
_OTHER_REPORTS_SECONDS = 1


async def server_reports(link: Link) -> list[Json]:
    """The VARZ report of each server that answers. Empty if this user cannot ask for them."""
    reports: list[Json] = []
    with link.exchange() as exchange, suppress(Forbidden):
        exchange.send(SERVER_REPORTS, b"")
        while data := await exchange.receive(_OTHER_REPORTS_SECONDS if reports else _FIRST_REPORT_SECONDS):
            report = msgspec.json.decode(data).get("data", {})
            reports.append(report)
            if len(reports) >= report.get("jetstream", {}).get("meta", {}).get("cluster_size", 1):
                break
    return reports


async def configured_storage(link: Link, replicas: int) -> int | None:
    """How many bytes of streams the account's limit and the smallest server allow. None if neither is known."""
    account = await JetStream(link, _FIRST_REPORT_SECONDS).api("INFO")
    tier = account.get("tiers", {}).get(f"R{replicas}")
    # An account's limit counts every replica, unless it is given for streams of this many replicas.
    limits = [tier["limits"]["max_storage"] if tier else account["limits"]["max_storage"] // replicas]
    limits += [each.get("jetstream", {}).get("config", {}).get("max_storage", 0) for each in await server_reports(link)]
    return min((limit for limit in limits if limit > 0), default=None)
