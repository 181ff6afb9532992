"""Who sent an HTTP request: the principal, session and claims of its verified token."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio
import httpx2
import jwt

from toolbus_bridge.errors import BridgeError
from toolbus_bridge.tokens import Tokens
from toolbus_contracts.errors import ConfigError

log = logging.getLogger("toolbus.mcp")

# Public keys only: with a shared secret, whoever can check a token can also make one.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_CLOCK_SKEW = 30
_KEYS_LAST = 300
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# These differ in each token, and say nothing about the user.
_OF_THE_TOKEN = ("exp", "iat", "nbf", "jti")


@dataclass(frozen=True)
class User:
    """What a valid token says."""

    principal: str
    session: str
    claims: dict[str, Any] = field(default_factory=dict)


class Users(Protocol):
    """Checks bearer tokens. Write your own for tokens of another kind, such as API keys."""

    async def verify(self, token: str) -> User | None:
        """None unless the token is valid."""


class BridgeUsers:
    """Tokens that your backend mints as for the bridge, with `may_call=True`. The token's chat is the session.

    `secret` is by default TOOLBUS_BRIDGE_SECRET.
    """

    def __init__(self, secret: str | bytes | None = None) -> None:
        self._tokens = Tokens(secret)

    async def verify(self, token: str) -> User | None:
        """None unless the token is valid, and lets its holder make calls."""
        try:
            grant = self._tokens.verify(token)
        except BridgeError:
            return None
        if not grant.may_call:
            log.warning("Refused a token that was minted without may_call=True.")
            return None
        return User(grant.principal, grant.chat, grant.claims)


class IssuerUsers:
    """JWT access tokens from an OAuth or OpenID Connect issuer, checked against its public keys.

    Args:
        issuer: The issuer's URL, exactly as its tokens give it in `iss`.
        audience: What a token must have in `aud`. MCP clients ask for this server's public URL.
        keys_url: The address of the issuer's keys (JWKS). By default its metadata gives it.
        principal_claim: The claim that names the user.
        session_claim: The claim that names the session. A token without it has the session `mcp`.
        scopes: OAuth scopes that a token must all have.
        refetch_after: The fewest seconds between two requests for the keys.
    """

    def __init__(
        self,
        issuer: str,
        audience: str,
        *,
        keys_url: str | None = None,
        principal_claim: str = "sub",
        session_claim: str = "chat",
        scopes: Iterable[str] = (),
        refetch_after: float = 10,
    ) -> None:
        if not audience:
            raise ConfigError("An issuer needs an audience, or a token for any other service would pass.")
        self.issuer, self.audience, self.scopes = _safe_url(issuer), audience, list(scopes)
        self._keys_url = keys_url and _safe_url(keys_url)
        self._principal_claim, self._session_claim = principal_claim, session_claim
        self._refetch_after = refetch_after
        self._keys: list[jwt.PyJWK] = []
        self._tried_at = self._fetched_at = float("-inf")
        self._fetching = anyio.Lock()

    async def fetch_keys(self) -> None:
        """Raises ConfigError if they cannot be had. `verify` calls it as needed; call it first to fail early."""
        self._tried_at = time.monotonic()
        try:
            async with httpx2.AsyncClient(timeout=5) as http:
                self._keys_url = self._keys_url or await self._discover(http)
                keys = jwt.PyJWKSet.from_dict((await http.get(self._keys_url)).raise_for_status().json()).keys
        except (httpx2.HTTPError, jwt.PyJWTError, ValueError, AttributeError) as error:
            raise ConfigError(f"The keys of {self.issuer} cannot be read: {error!r}") from None
        self._keys = [key for key in keys if key.public_key_use != "enc" and key.key_type != "oct"]
        self._fetched_at = self._tried_at

    async def verify(self, token: str) -> User | None:
        """None unless the issuer signed the token for this audience, and it has not expired."""
        try:
            claims = await self._claims_of(token)
            granted = claims.get("scope", claims.get("scp", ()))
            if missing := [
                s for s in self.scopes if s not in (granted.split() if isinstance(granted, str) else granted)
            ]:
                raise jwt.InvalidTokenError(f"It lacks the scope {missing[0]}")
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            log.info("Refused a token: %.200r", str(error))
            return None
        principal, session = claims[self._principal_claim], claims.get(self._session_claim, "mcp")
        facts = {name: value for name, value in claims.items() if name not in _OF_THE_TOKEN}
        return User(_as_id(principal), _as_id(session), facts)

    async def _claims_of(self, token: str) -> dict[str, Any]:
        key_id = jwt.get_unverified_header(token).get("kid")
        known = self._keys_for(key_id)
        # With a key at hand, only one request waits for the issuer.
        if not known or (time.monotonic() - self._fetched_at > _KEYS_LAST and not self._fetching.locked()):
            await self._refresh()
        for key in self._keys_for(key_id):
            try:
                return jwt.decode(
                    token,
                    key.key,
                    _ALGORITHMS,
                    audience=self.audience,
                    issuer=[self.issuer],
                    leeway=_CLOCK_SKEW,
                    options={"require": ["exp", self._principal_claim]},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
                continue
        raise jwt.InvalidTokenError("No key of the issuer has signed it")

    def _keys_for(self, key_id: str | None) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _refresh(self) -> None:
        """While the issuer is away, the keys that it last gave go on working."""
        async with self._fetching:
            if time.monotonic() - self._tried_at >= self._refetch_after:
                try:
                    await self.fetch_keys()
                except ConfigError as error:
                    log.warning("%s", error)

    async def _discover(self, http: httpx2.AsyncClient) -> str:
        base = httpx2.URL(self.issuer)
        path = base.path.rstrip("/")
        for known in (f"{path}/.well-known/openid-configuration", f"/.well-known/oauth-authorization-server{path}"):
            if (response := await http.get(base.copy_with(path=known))).is_success:
                about = response.json()
                if about.get("issuer") != self.issuer:
                    raise ConfigError(f"The issuer calls itself {about.get('issuer')!r}. Write it exactly so.")
                return _safe_url(str(about.get("jwks_uri")))
        raise ConfigError(f"{self.issuer} publishes no metadata. Give the address of its keys (--keys-url).")


def _as_id(claim: Any) -> Any:
    """Some issuers give an id as a number."""
    return str(claim) if type(claim) is int else claim


def _safe_url(url: str) -> str:
    """Whoever could change the keys on their way could be any user."""
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if not (parsed.host and (parsed.scheme == "https" or (parsed.scheme == "http" and parsed.host in _LOOPBACK))):
        raise ConfigError(f"{url!r} must be an https:// address.")
    return url
