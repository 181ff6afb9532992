"""Settings from the environment."""

import os
from typing import Any

import msgspec

from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings


def load_settings(**overrides: Any) -> Settings:
    """The defaults, then `TOOLBUS_<NAME>` variables, then the overrides."""
    names = Settings.__struct_fields__
    given = {name: text for name in names if (text := os.environ.get(f"TOOLBUS_{name.upper()}", "").strip())}
    try:
        return msgspec.convert(given | overrides, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Bad setting: {error}. Check the argument or its TOOLBUS_ variable.") from None
