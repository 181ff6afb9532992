"""Reading the MCP config of Claude Desktop, Cursor or VS Code."""

import io
import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import httpx2
import jsonc
import msgspec
from dotenv import dotenv_values

from toolbus.adapters.mcp.variables import Variables
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.tools import Effect
from toolbus_contracts.wire import Seconds

log = logging.getLogger("toolbus.mcp")

_MAX_FILE_BYTES = 16 * 1024 * 1024
# Claude and Cursor; then VS Code's mcp.json, settings, workspace file and dev container.
_PLACES = (
    ("mcpServers",),
    ("servers",),
    ("mcp", "servers"),
    ("mcp.servers",),
    ("settings", "mcp", "servers"),
    ("customizations", "vscode", "mcp", "servers"),
)
_TRANSPORTS = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}

Scalar = str | int | float | bool


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """A server's `toolbus` entry. Tools go by the server's own names for them."""

    # Believe the hints of its tools.
    trust: bool = False
    effects: dict[str, Effect] = {}
    only: list[str] | None = None
    prefix: str | None = None
    timeout: Seconds | None = None
    # Pass the text of its errors on to callers and models.
    show_errors: bool = False


class _Entry(msgspec.Struct, frozen=True, rename="camel"):
    """Other keys belong to other clients."""

    type: str | None = None
    command: str | None = None
    args: list[Scalar] = []
    env: dict[str, Scalar | None] = {}
    cwd: str | None = None
    url: str | None = None
    server_url: str | None = None
    http_url: str | None = None
    headers: dict[str, Scalar | None] = {}
    # Clients have several words for what is switched off. One that was passed over would offer more than was meant.
    disabled: bool = False
    enabled: bool = True
    disabled_tools: list[str] = []
    exclude_tools: list[str] = []
    include_tools: list[str] | None = None
    tools: list[str] | None = None
    env_file: str | None = None
    toolbus: Rules = Rules()


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """One server, with its variables filled in."""

    name: str
    transport: Literal["stdio", "http", "sse"]
    # The command, or the URL.
    target: str
    args: list[str]
    env: dict[str, str]
    cwd: str | None
    headers: dict[str, str]
    rules: Rules
    disabled_tools: list[str]
    # Each of these lists must name a tool for it to be served.
    allow_lists: list[list[str]]
    # What was taken from the environment.
    variables: dict[str, str]

    def __repr__(self) -> str:
        return f"ServerConfig({self.name!r})"


def read_config(path: Path) -> list[ServerConfig]:
    """The servers that are not disabled. One with a mistake is left out and logged, unless no other remains.

    No error quotes a command, URL or variable, which may hold a secret.
    """
    section, entries = _servers_in(_read(path), path)
    servers, mistakes = [], []
    for name, given in entries.items():
        try:
            if isinstance(given, dict):
                _check_spelling(given)
                given = {key: value for key, value in given.items() if value is not None}
            if (entry := msgspec.convert(given, _Entry, strict=False)).enabled and not entry.disabled:
                servers.append(_resolved(name, entry, Variables(path, section.get("inputs"))))
        except (msgspec.ValidationError, ConfigError) as error:
            advice = ' An effect is "read", "write" or "destructive".' if "effects[" in str(error) else ""
            mistakes.append(f"{path}, server {name!r}: {str(error).rstrip('.')}.{advice}")
    if not servers:
        raise ConfigError(" ".join(mistakes) or f"{path} has no MCP server that is enabled.")
    for mistake in mistakes:
        log.error("%s It is left out.", mistake)
    return servers


def _servers_in(content: Any, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The servers, after the object that holds them."""
    for *outer, last in _PLACES:
        section = content
        for key in outer:
            section = section.get(key) if isinstance(section, dict) else None
        if isinstance(section, dict) and isinstance(section.get(last), dict) and section[last]:
            return section, section[last]
    raise ConfigError(f'{path} has no "mcpServers" or "servers" object with a server in it.')


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than 16 MiB.")
        return jsonc.loads(data.decode(json.detect_encoding(data)), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path} is not valid JSON: {error.msg.removesuffix(' at')}, near line {error.lineno}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"an object has {key!r} twice, with different values")
        found[key] = value
    return found


def _check_spelling(given: dict[str, Any]) -> None:
    # Passed over as another client's key, "Disabled" or "Toolbus" would quietly offer more than was meant.
    known = {name.lower(): name for name in _Entry.__struct_encode_fields__}
    for key in given:
        if known.get(key.strip().lower(), key) != key:
            raise ConfigError(f"write {known[key.strip().lower()]!r}, not {key!r}")


def _check_address(url: str, headers: dict[str, str]) -> None:
    """The HTTP library's own errors quote what it cannot read, in pieces and escapes that no mask would match."""
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigError('its "url" must start with http:// or https://')
    try:
        httpx2.URL(url)
    except httpx2.InvalidURL:
        raise ConfigError('its "url" is not valid. In a password, write / ? # as %2F %3F %23') from None
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"its header {name!r} must be one line of ASCII")


def _read_env_file(path: Path) -> dict[str, str]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f'its "envFile" cannot be read: {getattr(error, "strerror", "it is not UTF-8")}') from None
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def _resolved(name: str, entry: _Entry, variables: Variables) -> ServerConfig:
    def expanded(value: Scalar, leave: Container[str] = ()) -> str:
        return variables.expand(value, leave) if isinstance(value, str) else json.dumps(value)

    def path_of(value: str) -> Path:
        return variables.workspace / os.path.expanduser(expanded(value))

    url = entry.url or entry.server_url or entry.http_url
    if bool(url) == bool(entry.command):
        raise ConfigError('it needs either a "command" or a "url"')
    target = expanded(url or entry.command or "").strip()
    guess = "stdio" if entry.command else "sse" if target.partition("?")[0].endswith("/sse") else "http"
    transport: Any = _TRANSPORTS.get(re.sub(r"[-_\s]", "", entry.type or guess).lower())
    if transport is None or (transport == "stdio") == bool(url):
        raise ConfigError('its "type" must be "stdio" with a command, or "http" or "sse" with a url')
    headers = {key: expanded(value).strip() for key, value in entry.headers.items() if value is not None}
    if url:
        _check_address(target, headers)
    env = _read_env_file(path_of(entry.env_file)) if entry.env_file else {}
    env |= {key: expanded(value) for key, value in entry.env.items() if value is not None}
    # Commands such as `mcp-remote` and `sh` fill these in themselves, which keeps a secret off the command line.
    its_own = {key for key, value in env.items() if value != os.environ.get(key)}
    args = [expanded(argument, its_own) for argument in entry.args]
    if not url:
        # Cursor also takes a whole command line. It is split first, since a variable's value may hold spaces.
        if not args and not shutil.which(os.path.expanduser(target)):
            with suppress(ValueError):
                target, *args = map(expanded, shlex.split(entry.command or ""))
        target = os.path.expanduser(target)
    return ServerConfig(
        name=name,
        transport=transport,
        target=target,
        args=args,
        env=env,
        cwd=str(path_of(entry.cwd or ".")),
        headers=headers,
        rules=entry.toolbus,
        disabled_tools=entry.disabled_tools + entry.exclude_tools,
        allow_lists=[
            names
            for names in (entry.toolbus.only, entry.include_tools, entry.tools)
            if names is not None and "*" not in names
        ],
        variables=variables.used,
    )
