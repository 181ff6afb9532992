"""Who is signed in.

The console has no passwords of its own: nats-server checks each operator's. What a person decides is sent with that
person's credentials, so the record of who did it does not rest on the console's word.
"""

import secrets
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import anyio
from msgspec.structs import replace

from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.runtime.credentials import Credentials
from toolbus_contracts.errors import ConfigError, Forbidden
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import NAME

LIFETIME = 12 * 3600
_RECHECK_AFTER = 30
_MAX_VISITORS = 1000


def connect_as(credentials: Credentials, settings: Settings) -> AbstractAsyncContextManager[Bus]:
    # The address is given so that a TOOLBUS_URL meant for another bus is not used.
    return connect(",".join(credentials.urls), credentials, settings=settings)


def same_secret(given: str, real: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), real.encode())


@dataclass
class Visitor:
    name: str
    credentials: Credentials
    cookie: str = field(default_factory=secrets.token_urlsafe, repr=False)
    # In every form, where another site cannot read it.
    form_token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    signed_in_at: float = field(default_factory=time.time)
    checked_at: float = field(default_factory=time.time)
    # What the next page says about the last action.
    notice: str = ""


class Access:
    def __init__(self, own: Credentials, settings: Settings, link_token: str | None) -> None:
        self._own = own
        self._settings = settings
        self._link_token = link_token
        self._visitors: dict[str, Visitor] = {}
        self._checks = anyio.CapacityLimiter(4)

    @property
    def has_link(self) -> bool:
        return self._link_token is not None

    def sign_in_by_link(self, token: str) -> Visitor | None:
        return self._admit(self._own) if self._link_token and same_secret(token, self._link_token) else None

    async def sign_in(self, name: str, password: str) -> Visitor | None:
        # An operator's app has the operator's name, except in development.
        theirs = Credentials(urls=self._own.urls, tls_ca=self._own.tls_ca, user=name, password=password)
        theirs = (
            replace(self._own, password=password)
            if name == self._own.user
            else replace(theirs, app=name, operator=name)
        )
        plausible = NAME.fullmatch(name) and 0 < len(password) <= 256
        return self._admit(theirs) if plausible and await self._is_operator(theirs) else None

    def sign_out(self, visitor: Visitor) -> None:
        self._visitors.pop(visitor.cookie, None)

    async def find(self, cookie: str) -> Visitor | None:
        """An operator who has been removed from the deployment is signed out."""
        if (visitor := self._visitors.get(cookie)) is None:
            return None
        now = time.time()
        if now - visitor.checked_at > _RECHECK_AFTER and await self._is_operator(visitor.credentials):
            visitor.checked_at = now
        if now - visitor.checked_at > _RECHECK_AFTER or now - visitor.signed_in_at > LIFETIME:
            self.sign_out(visitor)
            return None
        return visitor

    def bus_of(self, visitor: Visitor) -> AbstractAsyncContextManager[Bus]:
        return connect_as(visitor.credentials, self._settings)

    async def _is_operator(self, credentials: Credentials) -> bool:
        try:
            async with self._checks, connect_as(credentials, self._settings) as bus:
                await bus.status()
        except (ConfigError, Forbidden):
            return False
        return True

    def _admit(self, credentials: Credentials) -> Visitor:
        assert credentials.operator
        if len(self._visitors) >= _MAX_VISITORS:
            del self._visitors[next(iter(self._visitors))]
        visitor = Visitor(credentials.operator, credentials)
        self._visitors[visitor.cookie] = visitor
        return visitor
