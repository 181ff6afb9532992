"""A credentials file: where the bus is, a NATS user, and what that user may be."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from toolbus_contracts.errors import ConfigError


class Credentials(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The rights listed here only tell the client which subjects to use. nats-server enforces them."""

    urls: list[str]
    user: str
    password: str
    app: str | None = None
    # The app may answer any `ask` on its own calls, not only those for the end user.
    approver: bool = False
    # The app whose approvals this user reads and answers. Such a user has no app of its own, and makes no calls.
    approves: str | None = None
    operator: str | None = None
    # "*" may run as any worker, which only development credentials allow.
    worker: str | None = None
    core: bool = False
    # The PEM text of the authority that signed the server's certificate. Setting it requires TLS.
    tls_ca: str | None = None

    def __repr__(self) -> str:
        return f"Credentials(user={self.user!r})"


def data_dir() -> Path:
    return Path(os.environ.get("TOOLBUS_DIR") or ".toolbus")


def load_credentials(
    role: Literal["app", "worker", "core"], url: str | None = None, creds: Credentials | str | Path | None = None
) -> Credentials:
    """From the arguments, else TOOLBUS_URL and TOOLBUS_CREDS, else the file that `toolbus dev` left for the role."""
    source = creds or os.environ.get("TOOLBUS_CREDS")
    if not source:
        source = data_dir() / "creds" / f"dev-{role}.json"
        if not source.exists():
            raise ConfigError(
                f"No bus found in {data_dir()}. Run `toolbus dev` here, or set TOOLBUS_DIR or TOOLBUS_CREDS."
            )
    found = source if isinstance(source, Credentials) else _read(Path(source))
    urls = url or os.environ.get("TOOLBUS_URL")
    return msgspec.structs.replace(found, urls=[part.strip() for part in urls.split(",")]) if urls else found


def _read(path: Path) -> Credentials:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Credentials)
    except OSError as error:
        raise ConfigError(f"Cannot read the credentials in {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not a toolbus credentials file in UTF-8: {error}.") from None
