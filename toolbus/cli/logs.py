"""Logs, which go to standard error."""

import logging
import os

from toolbus.cli.terminal import block
from toolbus_contracts.errors import ConfigError

_LEVELS = ("debug", "info", "warning", "error")


class TextFormatter(logging.Formatter):
    """An exception's text may come from a model, so it cannot be trusted with the terminal."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return block(super().format(record))


def _formatter() -> logging.Formatter:
    chosen = os.environ.get("TOOLBUS_LOG_FORMAT", "").strip().lower() or "text"
    if chosen == "text":
        return TextFormatter()
    if chosen != "json":
        raise ConfigError(f"TOOLBUS_LOG_FORMAT is {chosen!r}. Use text or json.")
    from toolbus.monitoring.json_logs import JsonFormatter

    return JsonFormatter()


def configure_logging(level: int) -> None:
    """`level` is for toolbus's own loggers, unless TOOLBUS_LOG_LEVEL names another."""
    chosen = os.environ.get("TOOLBUS_LOG_LEVEL", "").strip().lower()
    if chosen and chosen not in _LEVELS:
        raise ConfigError(f"TOOLBUS_LOG_LEVEL is {chosen!r}. Use one of: {', '.join(_LEVELS)}.")
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("toolbus").setLevel(chosen.upper() or level)
