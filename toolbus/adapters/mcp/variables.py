"""The `${...}` variables of an MCP config, with the meanings that editors give them."""

import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from toolbus_contracts.errors import ConfigError

_VARIABLE = re.compile(r"\$\{(?:(env|input|config|command|workspaceFolder):(?!-))?([\w./ -]+?)(?::-([^{}]*))?\}")


class Variables:
    """Fills in one server's variables. `inputs` are the questions that VS Code would ask its user."""

    def __init__(self, config: Path, inputs: Any) -> None:
        self.workspace = _workspace_of(Path(os.path.abspath(config)))
        # What was taken from the environment, by name. Some of it is secret.
        self.used: dict[str, str] = {}
        listed = inputs if isinstance(inputs, list) else []
        self._inputs = {str(each.get("id")): each for each in listed if isinstance(each, dict)}
        self._predefined = {
            "workspaceFolder": str(self.workspace),
            "workspaceRoot": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "cwd": str(self.workspace),
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def expand(self, text: str, leave: Container[str] = ()) -> str:
        """Raises ConfigError for a variable that has no value. A plain `${NAME}` stays if NAME is in `leave`."""
        return _VARIABLE.sub(lambda found: found[0] if found[0][2:-1] in leave else self._value_of(found), text)

    def _value_of(self, found: re.Match[str]) -> str:
        kind, name, default = found.groups()
        if kind == "input":
            return self._input(name)
        if kind not in (None, "env"):
            raise ConfigError(f"only an editor knows ${{{kind}:{name}}}. Write its value, or ${{NAME}} for a variable")
        if kind is None and name in self._predefined:
            return self._predefined[name]
        # A shell's own, such as `${1}` in a script.
        if kind is None and not name.isidentifier():
            return found[0]
        if (value := os.environ.get(name) or default) is None and name not in os.environ:
            raise ConfigError(f"the environment variable {name} is not set")
        self.used[name] = (value or "").strip()
        return value or ""

    def _input(self, id: str) -> str:
        """Nobody can be asked here, so the answer to `api-key` is the variable API_KEY."""
        variable, asked = re.sub(r"\W", "_", id).upper(), self._inputs.get(id, {})
        if (value := os.environ.get(variable, asked.get("default"))) is None:
            raise ConfigError(f"nobody can be asked for ${{input:{id}}} here. Set the environment variable {variable}")
        self.used[f"{variable} password" if asked.get("password") else variable] = str(value).strip()
        return str(value)


def _workspace_of(config: Path) -> Path:
    """The project that the file belongs to. A user's own config belongs to none, so it is the current folder."""
    if config.parent.name in (".vscode", ".cursor", ".devcontainer") and config.parents[1] != Path.home():
        return config.parents[1]
    return config.parent if config.name == ".mcp.json" or config.suffix == ".code-workspace" else Path.cwd()
