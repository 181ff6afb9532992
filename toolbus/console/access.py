"""Who is signed in.

The console has no passwords of its own: nats-server checks each operator's password or key. All that a person reads
and decides goes through a connection with that person's credentials, so the record of who did it does not rest on the
console's word, and removing one operator affects no other.
"""

import secrets
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import anyio
from msgspec.structs import replace

from toolbus.console.notice import Notice
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.keys import find_key
from toolbus_contracts.errors import ConfigError, Forbidden
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import NAME

LIFETIME = 12 * 3600
_MAX_VISITORS = 1000


def connect_as(credentials: Credentials, settings: Settings) -> AbstractAsyncContextManager[Bus]:
    """Connect to the credentials' own bus, even if TOOLBUS_URL names another."""
    return connect(",".join(credentials.urls), credentials, settings=settings)


def same_secret(given: str, real: str) -> bool:
    """Compare in constant time."""
    return secrets.compare_digest(given.encode(errors="replace"), real.encode())


@dataclass
class Visitor:
    """One sign-in of an operator."""

    name: str
    credentials: Credentials
    # What the paths of this sign-in's pages start with. Its cookie goes to no other path.
    root: str
    cookie: str = field(default_factory=secrets.token_urlsafe, repr=False)
    # In every form, where another site cannot read it.
    form_token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    signed_in_at: float = field(default_factory=time.time)
    # What the next page says about the last action.
    notice: Notice | None = None


class Access:
    """Checks who wants to sign in, and remembers who has."""

    def __init__(self, own: Credentials, settings: Settings, link_token: str | None) -> None:
        self._own = own
        self._settings = settings
        self._link_token = link_token
        self._visitors: dict[str, Visitor] = {}
        self._checks = anyio.CapacityLimiter(4)

    @property
    def has_link(self) -> bool:
        """Whether the console printed a link that signs in."""
        return self._link_token is not None

    def check_link(self, token: str) -> Credentials | None:
        """The console's own credentials, if this is the token of its link."""
        return self._own if self._link_token and same_secret(token, self._link_token) else None

    async def check_password(self, name: str, password: str) -> Credentials | None:
        """The operator's credentials, if nats-server accepts them."""
        return await self._checked(replace(self._of(name), password=password)) if 0 < len(password) <= 256 else None

    async def check_key(self, name: str, text: str) -> Credentials | None:
        """The same for the text of a `.creds` or NKey file. Raises ConfigError if it cannot be used as a key."""
        if (key := find_key(text)) is None:
            raise ConfigError("That text holds no NKey seed of a user, which is a line that starts with SU.")
        # A refused connection would not say that the seed is damaged, or that the extra `nkeys` is missing.
        key.login("")
        if not (name := name or key.user()[0]):
            raise ConfigError("This key does not say whose it is, so give the operator's name too.")
        return await self._checked(replace(self._of(name), key=text))

    def admit(self, credentials: Credentials, root: str) -> Visitor:
        """Begin a sign-in with credentials that have been checked."""
        assert credentials.operator
        if len(self._visitors) >= _MAX_VISITORS:
            del self._visitors[next(iter(self._visitors))]
        visitor = Visitor(credentials.operator, credentials, root)
        self._visitors[visitor.cookie] = visitor
        return visitor

    def sign_out(self, visitor: Visitor) -> None:
        """End a sign-in, and forget its password or key."""
        self._visitors.pop(visitor.cookie, None)

    def find(self, cookie: str, root: str) -> Visitor | None:
        """The sign-in with this cookie and root, unless it has run out."""
        for old in [each for each in self._visitors.values() if time.time() - each.signed_in_at > LIFETIME]:
            self.sign_out(old)
        visitor = self._visitors.get(cookie)
        return visitor if visitor and same_secret(root, visitor.root) else None

    def bus_of(self, visitor: Visitor) -> AbstractAsyncContextManager[Bus]:
        """A new connection as the visitor. Entering it raises ConfigError once the operator has been removed."""
        return connect_as(visitor.credentials, self._settings)

    def _of(self, name: str) -> Credentials:
        """An operator's credentials, without a password or key. Its app has its name, except in development."""
        own = self._own
        app, operator = (own.app, own.operator) if name == own.user else (name, name)
        return Credentials(urls=own.urls, tls_ca=own.tls_ca, user=name, app=app, operator=operator)

    async def _checked(self, credentials: Credentials) -> Credentials | None:
        if not NAME.fullmatch(credentials.user):
            return None
        try:
            async with self._checks, connect_as(credentials, self._settings) as bus:
                await bus.status()
        except (ConfigError, Forbidden):
            return None
        return credentials
