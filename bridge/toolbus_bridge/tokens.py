"""Short-lived tokens, each for one principal and one chat, and seals on what passes through a browser."""

import hmac
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jwt
import msgspec

from toolbus_actors.client.requests import checked_text
from toolbus_bridge.errors import BridgeError
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.wire import Text

AUDIENCE = "toolbus-bridge"
MIN_SECRET_BYTES = 32
MAX_LIFETIME = 3600
MAX_TOKEN_CHARS = 8000
# What the clock of a host's backend may be ahead by.
_CLOCK_SKEW = 60


class _Payload(msgspec.Struct):
    sub: Text
    chat: Text
    exp: float
    nbf: float = 0
    claims: dict[str, Any] = {}
    may_call: bool = False


@dataclass(frozen=True, slots=True)
class Grant:
    """What a valid token says."""

    principal: str
    chat: str
    claims: dict[str, Any]
    may_call: bool
    expires_at: float


class Tokens:
    """`secret` is by default TOOLBUS_BRIDGE_SECRET. The host's backend and every copy of the bridge share it."""

    def __init__(self, secret: str | bytes | None = None) -> None:
        secret = secret or os.environ.get("TOOLBUS_BRIDGE_SECRET", "").strip()
        self._secret = secret.encode() if isinstance(secret, str) else secret
        if len(self._secret) < MIN_SECRET_BYTES:
            raise ConfigError(
                f"The bridge needs a secret of at least {MIN_SECRET_BYTES} bytes. "
                "Set TOOLBUS_BRIDGE_SECRET, for example to the output of `openssl rand -hex 32`."
            )
        self._seal_key = hmac.digest(self._secret, b"seal", "sha256")

    def mint(
        self,
        *,
        principal: str,
        chat: str,
        claims: Mapping[str, Any] | None = None,
        lifetime: float = 600,
        may_call: bool = False,
    ) -> str:
        """The holder can read `claims`. With `may_call` it can make calls of its own, without a model on the server."""
        if not 0 < lifetime <= MAX_LIFETIME:
            raise ValueError(f"A token's lifetime is above 0 and at most {MAX_LIFETIME} seconds.")
        payload = {
            "aud": AUDIENCE,
            "sub": checked_text("A principal", principal),
            "chat": checked_text("A chat's id", chat),
            "exp": time.time() + lifetime,
            "claims": dict(claims or {}),
            "may_call": may_call,
        }
        token = jwt.encode(payload, self._secret, "HS256")
        if len(token) > MAX_TOKEN_CHARS:
            raise ValueError(f"A token holds at most {MAX_TOKEN_CHARS:,} characters. Give it fewer claims.")
        return token

    def verify(self, token: str) -> Grant:
        """What a token grants. Raises `BridgeError` if it is not valid or has expired."""
        if len(token) > MAX_TOKEN_CHARS:
            raise BridgeError("unauthorized")
        try:
            # PyJWT's `leeway` would also keep an expired token valid.
            signed = jwt.decode(
                token, self._secret, ["HS256"], audience=AUDIENCE, options={"verify_iat": False, "verify_nbf": False}
            )
            payload = msgspec.convert(signed, _Payload)
        except (jwt.InvalidTokenError, msgspec.ValidationError):
            raise BridgeError("unauthorized") from None
        if payload.nbf > time.time() + _CLOCK_SKEW:
            raise BridgeError(
                "unauthorized", "This token is not valid yet. Check the clock of the server that made it."
            )
        if payload.exp > time.time() + MAX_LIFETIME + _CLOCK_SKEW:
            raise BridgeError("unauthorized", f"A token may last at most {MAX_LIFETIME} seconds.")
        return Grant(payload.sub, payload.chat, payload.claims, payload.may_call, payload.exp)

    def seal(self, grant: Grant, data: bytes) -> str:
        """Only a holder of the secret can make it, and it holds only in this chat."""
        chat = msgspec.json.encode([grant.principal, grant.chat])
        return hmac.digest(self._seal_key, chat + data, "sha256")[:16].hex()
