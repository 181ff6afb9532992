"""A credentials file: where the bus is, a NATS user, and what that user may be."""

import os
import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from toolbus_actors.runtime.keys import find_key, read_key
from toolbus_contracts.errors import ConfigError

# How the permissions that `toolbus permissions` prints name a user's roles.
_OWN_SUBJECTS = re.compile(r"toolbus\.(app|approver|operator|worker)\.([^.]+)\.[*>]")
# What a credentials file or a key file holds, as it is or in base64.
_SECRET = re.compile(r"""password\W*['"]\s*:|SU[A-Z2-7]{56}|[A-Za-z0-9+]{80}""")


class Credentials(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The rights listed here only tell the client which subjects to use. nats-server enforces them."""

    urls: list[str]
    user: str
    password: str = ""
    # In place of a password: the path of a file with an NKey seed, or of a `.creds` file, which also holds a JWT.
    key_file: str | None = None
    # The text of such a file, for a key that must stay in memory, as at a sign-in to the console.
    key: str = ""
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
    found = source if isinstance(source, Credentials) else _read(Path(source), wants_core=role == "core")
    if urls := url or os.environ.get("TOOLBUS_URL"):
        found = msgspec.structs.replace(found, urls=[part.strip() for part in urls.split(",")])
    if found.key_file and not found.urls:
        raise ConfigError(f"{source} does not say where NATS is. Set TOOLBUS_URL.")
    return found


def _read(path: Path, *, wants_core: bool) -> Credentials:
    try:
        text = path.read_text("utf-8-sig")
        if find_key(text):
            return _of_key(path, wants_core=wants_core)
        found = msgspec.json.decode(text, type=Credentials)
    except OSError as error:
        _refuse_secret("TOOLBUS_CREDS or creds", str(path))
        raise ConfigError(f"Cannot read the credentials in {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not a toolbus credentials file in UTF-8: {error}.") from None
    if bool(found.password) == bool(found.key_file):
        raise ConfigError(f"{path} must have either a password or a key_file.")
    if found.key_file:
        key_file = path.absolute().parent / os.path.expanduser(found.key_file)
        if not os.path.exists(key_file):
            _refuse_secret(f"key_file in {path}", found.key_file)
        read_key(key_file)
        return msgspec.structs.replace(found, key_file=str(key_file))
    return found


def _refuse_secret(what: str, path: str) -> None:
    """Hosting platforms invite putting a file's text in a variable. An error that quoted it would end up in a log."""
    if _SECRET.search(path):
        raise ConfigError(f"{what} must be the path of a file, and seems to be its text.") from None


def _of_key(path: Path, *, wants_core: bool) -> Credentials:
    """The credentials of a plain `.creds` file, whose permissions show the user's role."""
    name, allowed = read_key(path).user()
    role: dict[str, Any] = {"core": True} if ">" in allowed or (wants_core and not allowed) else {}
    for kind, who in (match.groups() for match in map(_OWN_SUBJECTS.fullmatch, allowed) if match):
        if kind != "approver":
            role[kind] = who
        elif "@" in who:
            name, _, approves = who.partition("@")
            role |= {"approver": True, "approves": approves}
        else:
            role["approver"] = True
    if not role:
        raise ConfigError(
            f"The key in {path} does not show its role. Name it as the key_file of a credentials file, "
            "such as `toolbus permissions` prints."
        )
    return Credentials(urls=[], user=name or path.stem, key_file=str(path.absolute()), **role)
