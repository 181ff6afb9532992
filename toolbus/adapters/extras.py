"""What an adapter says when its SDK is not installed."""

from importlib.util import find_spec

from toolbus_contracts.errors import ConfigError


class MissingExtra(ConfigError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, *, extra: str, package: str | None = None) -> None:
    if find_spec(module) is None:
        raise MissingExtra(f"This needs the '{extra}' extra of toolbus. To add it: pip install {package or extra}")
