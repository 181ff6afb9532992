"""The files of a model call: loading its references, and storing what it makes."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio.to_thread

from toolbus_actors.client.artifacts.source import sniff
from toolbus_actors.worker.context import Context, control_of
from toolbus_actors.worker.models.model import Media
from toolbus_actors.worker.tools import signatures
from toolbus_contracts.artifacts import ArtifactNotFound
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.capabilities import CAPABILITIES

LoadAsset = Callable[[str, Context], Awaitable[bytes | Media | None] | bytes | Media | None]
MintAsset = Callable[[Media, int, Context], str | Awaitable[str]]

# Recordings come in many containers, so only what is clearly something else is turned down.
_NOT_AUDIO = ("image/", "text/")


async def call_either(fn: Callable[..., Any], *args: Any) -> Any:
    """Call an async function, or a plain one in a thread."""
    if signatures.is_async(fn):
        return await fn(*args)
    # The worker's concurrency is the limit. In anyio's shared pool of 40, a request could time out in the queue.
    value = await anyio.to_thread.run_sync(partial(fn, *args), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return await value if inspect.isawaitable(value) else value


def _typed(media: Media) -> Media:
    return Media(media.data, media.media_type or sniff(media.data))


@dataclass(frozen=True)
class Assets:
    """The artifact store, or the host's own where it gave a hook. Failures that callers may see are InputProblem."""

    load_hook: LoadAsset | None
    mint_hook: MintAsset | None

    async def load(self, capability: str, slots: Mapping[str, list[str]], ctx: Context) -> dict[str, list[Media]]:
        """The files of each slot that has any."""
        kinds = CAPABILITIES[capability].slots
        places = [(slot, index, id) for slot, ids in slots.items() for index, id in enumerate(ids)]
        wanted = [(f"$.references.{slot}[{index}]", id, kinds[slot]) for slot, index, id in places]
        loaded: dict[str, list[Media]] = {}
        for (slot, _, _), media in zip(places, await self._load_all(wanted, ctx), strict=True):
            loaded.setdefault(slot, []).append(media)
        return loaded

    async def load_images(self, ids: list[str], ctx: Context) -> dict[str, Media]:
        """The images of a conversation. One that is shown twice counts twice, as it is sent twice."""
        wanted = [(f"$.messages, image {id[:80]!r}", id, "image") for id in ids]
        return dict(zip(ids, await self._load_all(wanted, ctx), strict=True))

    async def _load_all(self, wanted: Sequence[tuple[str, str, str]], ctx: Context) -> list[Media]:
        loaded = []
        room = control_of(ctx).settings.max_reference_bytes
        for place, artifact, kind in wanted:
            media = _typed(await self._load_one(artifact, place, room, ctx))
            room -= len(media.data)
            media_type = media.media_type or ""
            if not media_type.startswith("image/") if kind == "image" else media_type.startswith(_NOT_AUDIO):
                raise InputProblem(f"{place}: this slot takes {kind}, not {media_type[:100]}.")
            loaded.append(media)
        return loaded

    async def _load_one(self, artifact: str, place: str, room: int, ctx: Context) -> Media:
        limit = control_of(ctx).settings.max_reference_bytes
        too_large = InputProblem(f"{place}: the references are over {limit:,} bytes.", "input-too-large")
        try:
            if self.load_hook is None:
                info = await ctx.artifacts.info(artifact)
                if info.size > room:
                    raise too_large
                return Media(await ctx.artifacts.get(artifact), info.media_type)
            found = await call_either(self.load_hook, artifact, ctx)
        except ArtifactNotFound:
            found = None
        if found is None:
            raise InputProblem(f"{place}: no such artifact.", "artifact-not-found")
        media = found if isinstance(found, Media) else Media(found)
        if len(media.data) > room:
            raise too_large
        return media

    async def store(self, assets: Sequence[Media], ctx: Context) -> list[str]:
        ids = []
        for index, media in enumerate(map(_typed, assets)):
            if self.mint_hook is None:
                minted = (await ctx.artifacts.put(media.data, media_type=media.media_type)).id
            else:
                minted = await call_either(self.mint_hook, media, index, ctx)
            if not isinstance(minted, str) or not minted.strip() or len(minted) > 128 or not minted.isprintable():
                raise InputProblem("", "asset-id-invalid")
            ids.append(minted)
        return ids
