"""Fitting a backup's streams to servers that may be smaller than those it came from."""

from collections.abc import Iterable, Mapping

from rich.filesize import decimal

from toolbus.backups.archive import SavedStream
from toolbus.jetstream import Json
from toolbus_actors.executor.store.journal import MIN_STORE_BYTES
from toolbus_contracts.errors import ConfigError

# For the records that end unfinished calls, and for new calls to be accepted afterwards.
_LEAST_ROOM_FACTOR = 1.5


def fitting_limits(saved: Mapping[str, SavedStream], reports: list[Json], replaced: Iterable[Json]) -> dict[str, int]:
    """Each stream's limit, lowered only as far as needed. `replaced` describes the streams that will make room."""
    limits: dict[str, int] = {name: each.config["max_bytes"] for name, each in saved.items()}
    stores = [each["jetstream"] for each in reports if each.get("jetstream", {}).get("config")]
    if not stores:
        return limits
    room = min(each["config"]["max_storage"] - each["stats"]["reserved_storage"] for each in stores)
    room += sum(max(info["config"]["max_bytes"], 0) for info in replaced)
    # While it unpacks a snapshot, the server counts those files on top of the limits.
    room -= sum(each.state["bytes"] for each in saved.values()) + MIN_STORE_BYTES
    least = {name: max(int(each.state["bytes"] * _LEAST_ROOM_FACTOR), MIN_STORE_BYTES) for name, each in saved.items()}
    while (excess := sum(limits.values()) - room) > 0:
        can_shrink = [name for name in limits if limits[name] > least[name]]
        if not can_shrink:
            raise ConfigError(f"NATS needs room for {decimal(excess)} more. Free its disk or raise max_file_store.")
        largest = max(can_shrink, key=limits.__getitem__)
        limits[largest] = max(limits[largest] - excess, limits[largest] // 2, least[largest])
    return limits
