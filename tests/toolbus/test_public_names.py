"""What an editor shows of toolbus: every public name, method and option explains itself, and can be imported."""

import ast
import importlib
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import pytest

import toolbus

# `local` is left out, since it cannot be imported without its large extra.
ADAPTERS = ["anthropic", "langchain", "mcp", "openai", "openai_agents", "pydantic_ai", "vercel"]


@cache
def definitions(module):
    """The classes and functions in a module's source. An editor reads that, or the stub beside it."""
    path = Path(sys.modules[module].__file__)
    path = path.with_suffix(".pyi") if path.with_suffix(".pyi").exists() else path
    kinds = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    return {node.name: node for node in ast.parse(path.read_bytes()).body if isinstance(node, kinds)}


def is_ours(value):
    defined = inspect.isclass(value) or inspect.isfunction(value)
    return defined and value.__module__.startswith("toolbus") and value.__name__ in definitions(value.__module__)


def node_of(value):
    return definitions(value.__module__)[value.__name__]


def methods(node):
    """Of several overloads, the last."""
    found = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)}
    return [each for name, each in found.items() if not name.startswith("_")]


def undocumented(node, *, options=False):
    """An option is explained by a docstring under it, or by name in the docstring of its class."""
    text = ast.get_docstring(node)
    if not text:
        yield node.name
    if not isinstance(node, ast.ClassDef):
        return
    yield from (f"{node.name}.{each.name}" for each in methods(node) if not ast.get_docstring(each))
    for field, following in zip(node.body, [*node.body[1:], None], strict=True):
        if options and isinstance(field, ast.AnnAssign):
            explained = isinstance(following, ast.Expr) or f"`{field.target.id}`" in (text or "")
            if not explained:
                yield f"{node.name}.{field.target.id}"


def overrides(value):
    """Methods that a framework calls, and that its own base class explains."""
    foreign = [base for base in value.__mro__ if not base.__module__.startswith(("toolbus", "builtins"))]
    return [f"{value.__name__}.{name}" for name in vars(value) if any(name in vars(base) for base in foreign)]


def classes_in(annotation, module):
    names = re.findall(r"\w+", ast.unparse(annotation)) if annotation else []
    return [value for name in names if is_ours(value := vars(sys.modules[module]).get(name))]


def functions_of(value):
    node = node_of(value)
    return [each for each in (node.body if inspect.isclass(value) else [node]) if hasattr(each, "args")]


def public(module):
    module = importlib.import_module(module)
    names = getattr(module, "__all__", None) or [name for name in definitions(module.__name__) if name[0] != "_"]
    return [value for name in names if is_ours(value := getattr(module, name))]


@pytest.mark.parametrize(
    "module", ["toolbus", "toolbus.testing", "toolbus.bridge", *(f"toolbus.adapters.{name}" for name in ADAPTERS)]
)
def test_every_public_class_function_and_option_has_a_docstring(module):
    values = public(module)
    options = [
        found
        for value in values
        for function in functions_of(value)
        if function.args.kwarg
        for found in classes_in(function.args.kwarg.annotation, value.__module__)
    ]
    bases = [base for value in values if inspect.isclass(value) for base in value.__mro__ if is_ours(base)]
    missing = {name for value in values + bases for name in undocumented(node_of(value))}
    missing -= {name for value in bases for name in overrides(value)}
    missing |= {name for value in options for name in undocumented(node_of(value), options=True)}
    assert sorted(missing) == []


def test_what_a_public_method_returns_can_be_imported_from_toolbus():
    returned = {
        found.__name__
        for value in public("toolbus")
        for function in functions_of(value)
        if not function.name.startswith("_")
        for found in classes_in(function.returns, value.__module__)
    }
    assert "LimitInfo" in returned
    # What `ctx.progress` returns is only there to be awaited.
    assert sorted(returned - {*toolbus.__all__, "Sent"}) == []


def test_a_missing_docstring_is_found():
    source = 'class A:\n "Has `b`."\n a: int\n "A."\n b: int\n c: int\n def d(self): ...\n def _e(self): ...'
    assert list(undocumented(ast.parse(source).body[0], options=True)) == ["A.d", "A.c"]
