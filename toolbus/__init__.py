"""A message bus for the tool calls and model calls of AI agents.

The public names are listed in __init__.pyi. Each is imported on first use, so that the command line starts quickly.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

_MODULE_OF = {
    imported.name: statement.module
    for statement in ast.parse(Path(__file__).with_name("__init__.pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for imported in statement.names
}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'toolbus' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
