"""Checks of nats-server and of what it stores."""

import re
from collections.abc import Iterator

from rich.filesize import decimal

from toolbus import jetstream
from toolbus.deploy.binary import FLUSHES_SINCE
from toolbus.deploy.checks import permission_problem
from toolbus.deploy.config import SERVER_REPORTS
from toolbus.doctor.findings import Finding, listed, ok, problem, warning
from toolbus.jetstream import Json
from toolbus_actors.executor.store.journal import STREAM as JOURNAL

_SAFE_REPLICAS = 3
_NEARLY_FULL = 0.7


def check_versions(versions: set[str]) -> Iterator[Finding]:
    for text in sorted(versions):
        major, minor, patch = map(int, re.findall(r"\d+", text)[:3])
        if (major, minor, patch) < FLUSHES_SINCE:
            yield problem("version", f"nats-server {text} cannot flush each write to disk.", "Use 2.10 or later.")
        elif unsafe := permission_problem((major, minor, patch)):
            yield problem("version", unsafe, "Upgrade nats-server, one node at a time.")
        else:
            yield ok("version", f"nats-server {text}")


def check_flushing(reports: list[Json]) -> Iterator[Finding]:
    stores = {each["server_name"]: config for each in reports if (config := each.get("jetstream", {}).get("config"))}
    if not reports:
        yield problem(
            "flushing",
            "The servers do not show their settings, so they may lose accepted calls in a power cut.",
            f"Use a config from `toolbus init`, or import {SERVER_REPORTS} from the system account as that does.",
        )
    elif lazy := [name for name, config in stores.items() if not config.get("sync_always")]:
        yield problem(
            "flushing",
            f"A power cut could lose accepted calls on {listed(lazy)}.",
            "Put `sync_interval: always` in the jetstream block of each one's config, and restart it.",
        )
    elif stores:
        yield ok("flushing", f"Each write is flushed to disk on {listed(sorted(stores))}.")
    size = max((each.get("jetstream", {}).get("meta", {}).get("cluster_size", 0) for each in reports), default=0)
    if len(reports) < size:
        found = f"Only {len(reports)} of {size} servers answer, so the others were not checked."
        yield warning("servers", found, "Start those that are down: the bus stops when most are.")


def check_streams(streams: dict[str, Json], *, clustered: bool) -> Iterator[Finding]:
    if JOURNAL not in streams:
        yield problem("journal", "There is no journal.", "Start an executor with `toolbus serve`, or restore a backup.")
    elif jetstream.is_half_restored(streams[JOURNAL]):
        yield problem("journal", "A restore has not finished.", "Let it end, or run `toolbus restore` again.")
    for name, info in streams.items():
        yield _replicas(name, info, clustered)
        yield _room(name, info)


def _replicas(name: str, info: Json, clustered: bool) -> Finding:
    count = info["config"]["num_replicas"]
    if not clustered:
        return ok("replicas", f"{name} is on one server, so only a backup outlasts its disk.")
    if not info.get("cluster", {}).get("leader"):
        return problem("replicas", f"{name} has no leader.", "Start the nodes that are down.")
    if count < _SAFE_REPLICAS:
        found = f"{name} has too few replicas ({count}), so losing one node of this cluster can stop the bus."
        return problem("replicas", found, f"Restart the core actors with TOOLBUS_REPLICAS={_SAFE_REPLICAS}.")
    if behind := jetstream.lagging_replicas(info):
        found = f"{name} is behind or away on {listed(behind)}."
        return warning("replicas", found, "Start that node, or let it catch up before you stop another.")
    return ok("replicas", f"{name} has {count} replicas, all up to date.")


def _room(name: str, info: Json) -> Finding:
    used, limit = info["state"]["bytes"], info["config"]["max_bytes"]
    found = f"{name} holds {decimal(used)}" + (f" of {decimal(limit)}." if limit > 0 else ".")
    if 0 < limit * _NEARLY_FULL < used:
        prefix = "TOOLBUS" if name == JOURNAL else "TOOLBUS_ARTIFACT"
        return warning("disk", found, f"Raise {prefix}_STORE_BYTES or lower {prefix}_RETENTION.")
    return ok("disk", found)
