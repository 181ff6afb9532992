"""Logging in with a NATS key: an NKey seed, or a `.creds` file, which holds a seed and the user's JWT."""

import base64
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from toolbus_contracts.errors import ConfigError

_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)


class _Subjects(msgspec.Struct):
    allow: list[str] = []


class _Rights(msgspec.Struct):
    pub: _Subjects = msgspec.field(default_factory=_Subjects)


class _Claims(msgspec.Struct):
    sub: str
    name: str = ""
    nats: _Rights = msgspec.field(default_factory=_Rights)


class Key(NamedTuple):
    """What a key file holds."""

    seed: str
    jwt: str | None

    def __repr__(self) -> str:
        return "Key(...)"

    def login(self, nonce: str) -> dict[str, str]:
        """The fields of CONNECT that prove, by signing the server's `nonce`, that the client has this key."""
        nkeys = _nkeys()
        try:
            pair = nkeys.from_seed(bytearray(self.seed.encode()))
        except nkeys.NkeysError:
            raise ConfigError("The NKey seed is damaged.") from None
        signature = base64.urlsafe_b64encode(pair.sign(nonce.encode())).rstrip(b"=").decode()
        return {"sig": signature} | ({"jwt": self.jwt} if self.jwt else {"nkey": pair.public_key.decode()})

    def user(self) -> tuple[str, list[str]]:
        """The user's name, and the subjects that the JWT lets it publish to. The server verifies that, not we."""
        payload = (self.jwt or "..").split(".")[1]
        try:
            claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims)
        except (ValueError, msgspec.DecodeError):
            return "", []
        return claims.name or claims.sub, claims.nats.pub.allow


def find_key(text: str) -> Key | None:
    """The key in the text of a file; None if it holds no user's seed."""
    seed, jwt = _SEED.search(text), _JWT.search(text)
    return Key(seed[1], jwt[1] if jwt else None) if seed else None


def read_key(path: Path) -> Key:
    """Raises ConfigError if the file cannot be used to log in."""
    _nkeys()
    try:
        key = find_key(path.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise ConfigError(f"Cannot read the key in {path}: {error.strerror}.") from None
    if key is None:
        raise ConfigError(f"{path} holds no NKey seed of a user, which is a line that starts with SU.")
    return key


def _nkeys() -> Any:
    try:
        import nkeys  # type: ignore[import-untyped]
    except ImportError:
        raise ConfigError("Logging in with a key needs toolbus's extra `nkeys`. Install that.") from None
    return nkeys
