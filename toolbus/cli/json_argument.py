"""JSON that is given on the command line, in a file or on standard input."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from toolbus_contracts.errors import ConfigError
from toolbus_contracts.inputs import InputProblem, parse_json, whole_characters

FORMS = "JSON text, @FILE, or - for standard input"

# Above any input that a bus takes, even in UTF-16.
_MAX_BYTES = 4 * 1024 * 1024
_MAX_DEPTH = 100


def json_text(given: str) -> str:
    if given != "-" and not given.startswith("@"):
        # The client would mend such bytes, and the tool get another text than was meant.
        if whole_characters(given) != given:
            raise ConfigError("The JSON on the command line is not UTF-8 text. Check the terminal's encoding.")
        return _not_blank(given, "The JSON on the command line")
    name = "Standard input" if given == "-" else given[1:]
    try:
        with nullcontext(sys.stdin.buffer) if given == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{name} is larger than {_MAX_BYTES >> 20} MiB, which is more than any call can carry.")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{name} is not Unicode text. Save it as UTF-8.") from None
    return _not_blank(text, name)


def _not_blank(text: str, name: str) -> str:
    # As a failed export or pipe leaves it. A model's empty text means `{}`, but this should not run a tool.
    if not text.strip():
        raise ConfigError(f"{name} is empty. For no input, write {{}}.")
    return text


def json_value(given: str, what: str) -> Any:
    try:
        return parse_json(json_text(given).encode(), _MAX_DEPTH)
    except InputProblem as error:
        raise ConfigError(f"{what}: {error}") from None


def json_object(given: str, what: str) -> dict[str, Any]:
    value = json_value(given, what)
    if not isinstance(value, dict):
        raise ConfigError(f"{what} must be a JSON object.")
    return value
