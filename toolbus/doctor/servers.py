"""Checks of nats-server and of what it stores."""

from collections.abc import Iterator

from rich.filesize import decimal

from toolbus import jetstream
from toolbus.deploy.checks import SHOW_OR_VOUCH, version_problem
from toolbus.deploy.config import STREAM_REPORTS
from toolbus.deploy.replicas import Replication
from toolbus.doctor.findings import Finding, listed, ok, problem, warning
from toolbus_actors.executor.store.journal import STREAM as JOURNAL
from toolbus_actors.executor.store.labels import Labels
from toolbus_actors.executor.store.recovery import WENT_BACK
from toolbus_actors.runtime.handshake import ServerInfo
from toolbus_actors.runtime.jetstream import Json

# Its makers keep only the two newest minor versions.
_GETS_FIXES = (2, 14, 0)
_SAFE_REPLICAS = 3
_NEARLY_FULL = 0.7


def check_versions(versions: set[str], *, clustered: bool) -> Iterator[Finding]:
    for text in sorted(versions):
        if unsafe := version_problem(text, clustered=clustered):
            yield problem("version", unsafe, "See the manual's page on upgrades.")
        elif ServerInfo(version=text).release < _GETS_FIXES:
            yield warning("version", f"nats-server {text} gets no more fixes from its makers.", "Use 2.15 or later.")
        else:
            yield ok("version", f"nats-server {text}")


def check_flushing(reports: list[Json], *, trusted: bool = False) -> Iterator[Finding]:
    stores = {each["server_name"]: config for each in reports if (config := each.get("jetstream", {}).get("config"))}
    if not reports and trusted:
        found = "The servers do not show their settings, so their flushing is taken on trust."
        yield warning("flushing", found, "Keep `sync_interval: always` in the jetstream block of each one's config.")
    elif not reports:
        found = "The servers do not show their settings, so they may lose accepted calls in a power cut."
        yield problem("flushing", found, SHOW_OR_VOUCH)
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


def check_streams(
    streams: dict[str, Json], replicated: dict[str, Replication], *, clustered: bool
) -> Iterator[Finding]:
    if JOURNAL not in streams:
        yield problem("journal", "There is no journal.", "Start an executor with `toolbus serve`, or restore a backup.")
    elif jetstream.is_half_restored(streams[JOURNAL]):
        yield problem("journal", "A restore has not finished.", "Let it end, or run `toolbus restore` again.")
    elif Labels.of(streams[JOURNAL]["config"].get("metadata")).lost:
        found, _, advice = WENT_BACK.partition(". ")
        yield problem("journal", f"{found}.", advice)
    for name, info in streams.items():
        yield _replicas(name, info, replicated[name], clustered)
        yield _room(name, info)


def _replicas(name: str, info: Json, replication: Replication, clustered: bool) -> Finding:
    count = info["config"]["num_replicas"]
    if not clustered:
        return ok("replicas", f"{name} is on one server, so only a backup outlasts its disk.")
    if not info.get("cluster", {}).get("leader"):
        return problem("replicas", f"{name} has no leader.", "Start the nodes that are down.")
    if count < _SAFE_REPLICAS:
        found = f"{name} has too few replicas ({count}), so losing one node of this cluster can stop the bus."
        return problem("replicas", found, f"Restart the core actors with TOOLBUS_REPLICAS={_SAFE_REPLICAS}.")
    if replication.behind:
        found = f"{name} is behind or away on {listed(replication.behind)}."
        return warning("replicas", found, "Start that node, or let it catch up before you stop another.")
    if not replication.proven:
        found = f"{name} has {count} replicas, but its nodes do not show how much of it they hold."
        advice = f"Run `toolbus init` again and send the servers SIGHUP. On your own NATS, import {STREAM_REPORTS}."
        return warning("replicas", found, advice)
    return ok("replicas", f"{name} has {count} replicas, all up to date.")


def _room(name: str, info: Json) -> Finding:
    used, limit = info["state"]["bytes"], info["config"]["max_bytes"]
    found = f"{name} holds {decimal(used)}" + (f" of {decimal(limit)}." if limit > 0 else ".")
    if 0 < limit * _NEARLY_FULL < used:
        prefix = "TOOLBUS" if name == JOURNAL else "TOOLBUS_ARTIFACT"
        return warning("disk", found, f"Raise {prefix}_STORE_BYTES or lower {prefix}_RETENTION.")
    return ok("disk", found)
