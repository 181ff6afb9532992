"""Importing a user's code, named as a file or as a module."""

import importlib
import importlib.util
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from toolbus_contracts.errors import ConfigError

_MODULE = re.compile(r"\w+(\.\w+)*")


def names_a_file(where: str) -> bool:
    return where.lower().endswith(".py") or not _MODULE.fullmatch(where)


def import_root(where: str) -> Path:
    """The folder that the code's own imports start from: a file's folder, or the one that holds its package."""
    if not names_a_file(where):
        return Path.cwd()
    folder = Path(where).resolve().parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def load_module(where: str, *, may_shadow: bool = True) -> ModuleType:
    """Import FILE.py or a module. It can import its neighbours, its package, and what is in the working directory.

    With `may_shadow`, its neighbours come before installed packages of the same name, as under `python FILE`.
    """
    root, path = import_root(where), Path(where).resolve()
    if names_a_file(where) and not (path.is_file() and path.suffix.lower() == ".py"):
        raise ConfigError(f"There is no Python file {where}.")
    if may_shadow:
        sys.path.insert(0, str(root))
    folders = [root, path.parent, Path.cwd()] if names_a_file(where) else [root]
    sys.path += [name for name in map(str, dict.fromkeys(folders)) if name not in sys.path]
    return _load_file(path, root) if names_a_file(where) else importlib.import_module(where)


def _load_file(path: Path, root: Path) -> ModuleType:
    # A folder with no `__init__.py` is a package too, when seen from the working directory.
    starts = [Path.cwd(), root] if root == path.parent else [root, Path.cwd(), path.parent]
    names = [name for start in starts if (name := _name_from(start, path))]
    name = names[0] if names else f"toolbus_file_{path.stem}"
    package = name.rpartition(".")[0]
    if package and name not in sys.modules:
        importlib.import_module(package)
        if name in sys.modules:
            # The package's `__init__.py` has imported it.
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    # A neighbour that imports it must get this module by any name, or its tools would go on a second Worker.
    sys.modules.update(dict.fromkeys([name, *names], module))
    if package:
        setattr(sys.modules[package], name.rpartition(".")[2], module)
    spec.loader.exec_module(module)
    return module


def _name_from(start: Path, path: Path) -> str | None:
    """The name by which `import` finds the file from a folder on `sys.path`, unless it finds something else first."""
    if not path.is_relative_to(start):
        return None
    parts = path.relative_to(start).with_suffix("").parts
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    if not parts or not all(part.isidentifier() for part in parts) or parts[0] == "__main__":
        return None
    top = importlib.util.find_spec(parts[0])
    found = [*(top.submodule_search_locations or ()), top.origin] if top else []
    return ".".join(parts) if str(path) in found or str(start / parts[0]) in found else None
