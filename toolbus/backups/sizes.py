"""Fitting a backup's streams to servers that may be smaller than those it came from."""

from collections.abc import Iterable, Mapping
from math import ceil, inf

from rich.filesize import decimal

from toolbus.backups.archive import SavedStream
from toolbus_actors.executor.store.journal import MIN_STORE_BYTES
from toolbus_actors.runtime.jetstream import Json
from toolbus_contracts.errors import ConfigError

# For the records that end unfinished calls, and for new calls to be accepted afterwards.
_LEAST_ROOM_FACTOR = 1.5


def least_limit(state: Json) -> int:
    """The lowest limit with which a stream in this state can go on."""
    return max(int(state["bytes"] * _LEAST_ROOM_FACTOR), MIN_STORE_BYTES)


def fitting_limits(saved: Mapping[str, SavedStream], reports: list[Json], replaced: Iterable[Json]) -> dict[str, int]:
    """Each stream's limit, lowered only as far as needed. `replaced` describes the streams that will make room."""
    limits: dict[str, int] = {name: each.config["max_bytes"] for name, each in saved.items()}
    # While it unpacks a snapshot, the server counts those files on top of the limits.
    room = _room(reports, replaced) - sum(each.state["bytes"] for each in saved.values()) - MIN_STORE_BYTES
    return _fit(limits, {name: least_limit(each.state) for name, each in saved.items()}, room)


def limits_beside(size: int, present: Mapping[str, Json], reports: list[Json]) -> dict[str, int]:
    """Limits for the `present` streams that leave room to unpack a snapshot into one more, whose limit is `size`."""
    limits: dict[str, int] = {name: max(info["config"]["max_bytes"], 0) for name, info in present.items()}
    least = {name: info["state"]["bytes"] + MIN_STORE_BYTES for name, info in present.items()}
    return _fit(limits, least, _room(reports, present.values()) - size - size / _LEAST_ROOM_FACTOR)


def _room(reports: list[Json], replaced: Iterable[Json]) -> float:
    """What the smallest server could reserve if the `replaced` streams were gone."""
    stores = [each["jetstream"] for each in reports if each.get("jetstream", {}).get("config")]
    free: float = min(
        (each["config"]["max_storage"] - each["stats"]["reserved_storage"] for each in stores), default=inf
    )
    return free + sum(max(int(info["config"]["max_bytes"]), 0) for info in replaced)


def _fit(limits: dict[str, int], least: Mapping[str, int], room: float) -> dict[str, int]:
    while sum(limits.values()) > room:
        excess = ceil(sum(limits.values()) - room)
        can_shrink = [name for name in limits if limits[name] > least[name]]
        if not can_shrink:
            raise ConfigError(f"NATS needs room for {decimal(excess)} more. Free its disk or raise max_file_store.")
        largest = max(can_shrink, key=limits.__getitem__)
        limits[largest] = max(limits[largest] - excess, limits[largest] // 2, least[largest])
    return limits
