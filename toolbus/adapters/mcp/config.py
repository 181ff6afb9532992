"""Reading the `mcpServers` JSON that MCP clients use."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import httpx2
import msgspec

from toolbus_contracts.errors import ConfigError
from toolbus_contracts.inputs import InputProblem, parse_json
from toolbus_contracts.tools import Effect
from toolbus_contracts.wire import Seconds

_MAX_FILE_BYTES = 16 * 1024 * 1024
_VARIABLE = re.compile(r"\$\{(?:env:)?([A-Za-z_]\w*)(?::-([^}]*))?\}")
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
    env: dict[str, Scalar] = {}
    cwd: str | None = None
    url: str | None = None
    server_url: str | None = None
    http_url: str | None = None
    headers: dict[str, str] = {}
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
    """The servers that are not disabled. No error quotes a command, URL or variable, which may hold a secret."""
    content = _read(path)
    entries = content.get("mcpServers", content.get("servers")) if isinstance(content, dict) else None
    if not isinstance(entries, dict):
        raise ConfigError(f'{path} has no "mcpServers" object at its top level.')
    servers = []
    for name, given in entries.items():
        try:
            if isinstance(given, dict):
                _check_spelling(given)
                given = {key: value for key, value in given.items() if value is not None}
            if (entry := msgspec.convert(given, _Entry)).enabled and not entry.disabled:
                servers.append(_resolved(name, entry))
        except (msgspec.ValidationError, ConfigError) as error:
            advice = ' An effect is "read", "write" or "destructive".' if "effects[" in str(error) else ""
            raise ConfigError(f"{path}, server {name!r}: {str(error).rstrip('.')}.{advice}") from None
    if not servers:
        raise ConfigError(f"{path} has no MCP server that is enabled.")
    return servers


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than 16 MiB.")
        return parse_json(data.decode(json.detect_encoding(data)).encode(), 64)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except InputProblem as error:
        raise ConfigError(f"{path}: {error} It must be plain JSON, with no comments or trailing commas.") from None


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


def _resolved(name: str, entry: _Entry) -> ServerConfig:
    variables: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        variable, default = found.groups()
        if (value := os.environ.get(variable) or default) is None and variable not in os.environ:
            raise ConfigError(f"the environment variable {variable} is not set")
        variables[variable] = (value or "").strip()
        return value or ""

    def expanded(value: Scalar) -> str:
        if not isinstance(value, str):
            return json.dumps(value)
        if "${input:" in value:
            raise ConfigError("nobody can be asked for an ${input:...} here. Write ${NAME}, and set that variable")
        return _VARIABLE.sub(value_of, value)

    if entry.env_file:
        raise ConfigError('"envFile" is not read. List the variables under "env", as "NAME": "${NAME}"')
    url = entry.url or entry.server_url or entry.http_url
    if bool(url) == bool(entry.command):
        raise ConfigError('it needs either a "command" or a "url"')
    target = expanded(url or entry.command or "").strip()
    guess = "stdio" if entry.command else "sse" if target.partition("?")[0].endswith("/sse") else "http"
    transport: Any = _TRANSPORTS.get(re.sub(r"[-_\s]", "", entry.type or guess).lower())
    if transport is None or (transport == "stdio") == bool(url):
        raise ConfigError('its "type" must be "stdio" with a command, or "http" or "sse" with a url')
    headers = {key: expanded(value).strip() for key, value in entry.headers.items()}
    if url:
        _check_address(target, headers)
    return ServerConfig(
        name=name,
        transport=transport,
        target=target,
        args=[expanded(argument) for argument in entry.args],
        env={key: expanded(value) for key, value in entry.env.items()},
        cwd=os.path.expanduser(expanded(entry.cwd)) if entry.cwd else None,
        headers=headers,
        rules=entry.toolbus,
        disabled_tools=entry.disabled_tools + entry.exclude_tools,
        allow_lists=[
            names
            for names in (entry.toolbus.only, entry.include_tools, entry.tools)
            if names is not None and "*" not in names
        ],
        variables=variables,
    )
