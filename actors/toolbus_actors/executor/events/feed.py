"""Reading stored events, and waiting for new ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio
from msgspec.structs import replace

from toolbus_actors.executor.store.event_queries import read_events
from toolbus_actors.executor.store.queries import Queries
from toolbus_contracts.events import CallEvent, EventPage, ReadEvents

_LONGEST_WAIT = 2.0
# Under load, a reader is better served by one query for many commits.
_GATHER = 0.01


class Feed:
    def __init__(self, index_queries: Queries) -> None:
        self._queries = index_queries
        # By session; None for readers of all sessions.
        self._bells: dict[str | None, set[anyio.Event]] = {}

    def ring(self, events: list[CallEvent]) -> None:
        if self._bells:
            for session in {None, *(event.session for event in events)}:
                for bell in self._bells.get(session, ()):
                    bell.set()

    async def read(
        self, request: ReadEvents, tools: Sequence[str] | None = None, wait: float = _LONGEST_WAIT
    ) -> EventPage:
        give_up = anyio.current_time() + wait
        while True:
            with self._bell(request.session) as bell:
                page, at_end = await self._queries.run(read_events, request, tools)
                if page.events or request.after is None or anyio.current_time() >= give_up:
                    return page
                if at_end:
                    with anyio.CancelScope(deadline=give_up):
                        await bell.wait()
                    if not bell.is_set():
                        return page
                    await anyio.sleep(_GATHER)
            request = replace(request, after=page.cursor)

    @contextmanager
    def _bell(self, session: str | None) -> Iterator[anyio.Event]:
        bell = anyio.Event()
        self._bells.setdefault(session, set()).add(bell)
        try:
            yield bell
        finally:
            self._bells[session].remove(bell)
            if not self._bells[session]:
                del self._bells[session]
