"""The stub that shows editors the blocking twins: the async classes' own signatures and docstrings, without `async`."""

import ast
import builtins
import inspect
import sys
from collections.abc import Iterator

from toolbus_actors.client import twins
from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.client.bus import Bus
from toolbus_actors.client.event import Event
from toolbus_actors.client.session import Session

_TWINS = {Bus: twins.BusMethods, Session: twins.SyncSession, Artifacts: twins.SyncArtifacts, Event: twins.SyncEvent}
_RENAMED = {kind.__name__: twin.__name__ for kind, twin in _TWINS.items()}
_HEAD = """# Written by scripts/generate from the async classes.
# ruff: noqa
# fmt: off
"""
_IMPORTS = {
    "from collections.abc import Iterator",
    "from typing import Any",
    "from toolbus_actors.runtime.blocking import Blocking",
}


class _Blocking(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Name(_RENAMED.get(node.id, node.id))

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return ast.Name(_RENAMED[node.value]) if node.value in _RENAMED else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if ast.unparse(node.value) in ("AsyncIterator", "AsyncGenerator"):
            item = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) else node.slice
            node = ast.Subscript(ast.Name("Iterator"), item)
        return self.generic_visit(node)


def stub() -> str:
    imports, classes = set(_IMPORTS), []
    for kind, twin in _TWINS.items():
        body: list[ast.stmt] = [ast.Expr(ast.Constant(twin.__doc__))]
        for base in kind.__mro__[:-1]:
            members = list(_members(ast.parse(inspect.getsource(base)).body[0]))
            imports |= set(_imports_for(members, base.__module__))
            body += members
        header = ast.parse(f"class {twin.__name__}(Blocking): ...").body[0]
        header.body = body
        classes.append(ast.unparse(ast.fix_missing_locations(header)))
    return "\n".join([_HEAD, *sorted(imports), "", "\n\n".join(classes), ""])


def _members(definition: ast.ClassDef) -> Iterator[ast.stmt]:
    for node in definition.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if node.name == "__init__":
            stored = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
            names = dict.fromkeys(each.attr for each in stored if isinstance(each.ctx, ast.Store))
            yield from (ast.parse(f"{name}: Any").body[0] for name in names if name[0] != "_")
        elif node.name[0] != "_":
            plain = ast.parse(f"def {node.name}(): ...").body[0]
            plain.args, plain.returns, plain.decorator_list = node.args, node.returns, node.decorator_list
            plain = _Blocking().visit(plain)
            if ast.get_docstring(node):
                plain.body = node.body[:1]
            yield plain


def _imports_for(members: list[ast.stmt], module: str) -> Iterator[str]:
    """Each name that the signatures use comes from where the async class's own module gets it."""
    homes = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            homes |= {alias.asname or alias.name: f"{start}import {ast.unparse(alias)}" for alias in node.names}
    methods = [member for member in members if isinstance(member, ast.FunctionDef)]
    used = {node.id for method in methods for node in ast.walk(method) if isinstance(node, ast.Name)}
    for name in used - {*_RENAMED.values(), *dir(builtins), "Iterator", "Any"}:
        yield homes.get(name, f"from {module} import {name}")
