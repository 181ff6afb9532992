"""What a callable says about itself, through partials, methods, decorators and callable objects."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

import docstring_parser

# docstring-parser drops text that it has no section for, such as a closing warning. So the list is cut out instead.
_ARGUMENT_LIST = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):[ ]*\n (?:[ ]+.*\n|\n)*
      | ^:(?:param|parameter|arg|argument|type)[ ].*\n (?:[ ]+.*\n)*
      | ^Parameters\n-+\n (?:[ ]+.*\n|\n|\w+(?:,[ ]\w+)*(?:[ ]?:.*)?\n(?!-))*""",
    re.MULTILINE | re.VERBOSE,
)


def layers(fn: Any) -> Iterator[Any]:
    """The callable, and each one that it wraps, down to the function that was written."""
    while True:
        yield fn
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif inspect.isroutine(fn) or inspect.isclass(fn):
            return
        else:
            fn = fn.__call__


def is_async(fn: Callable[..., Any]) -> bool:
    # A plain wrapper around a coroutine function hands on its coroutine.
    return any(map(inspect.iscoroutinefunction, layers(fn)))


def is_generator(fn: Callable[..., Any]) -> bool:
    *_, written = layers(fn)
    return inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written)


def name_of(fn: Callable[..., Any]) -> str:
    named = next(layer for layer in layers(fn) if hasattr(layer, "__name__"))
    name: str = type(named.__self__).__name__ if named.__name__ == "__call__" else named.__name__
    return name


def fixed_keywords(fn: Callable[..., Any]) -> set[str]:
    """Arguments that a partial has fixed. Its signature shows them as defaults, but no model may change them."""
    return {name for layer in layers(fn) if isinstance(layer, functools.partial) for name in layer.keywords}


def resolved(annotation: Any, fn: Callable[..., Any], extra_names: dict[str, Any]) -> Any:
    """An annotation with its quoted names looked up where the function was written."""
    if type(annotation) is type:
        return annotation
    *_, written = layers(fn)
    names = getattr(written, "__globals__", None) or vars(inspect.getmodule(written) or object)
    local = {name: value for name, value in extra_names.items() if name not in names}
    if inspect.isfunction(written) and written.__closure__:
        for name, cell in zip(written.__code__.co_freevars, written.__closure__, strict=True):
            try:
                local[name] = cell.cell_contents
            except ValueError:
                continue
    holder = SimpleNamespace(__annotations__={"it": annotation})
    return get_type_hints(holder, names if isinstance(names, dict) else dict(names), local, include_extras=True)["it"]


def return_type(fn: Callable[..., Any]) -> Any:
    """`Any` if it states none. Raises NameError for one that only a type checker knows."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    returns = getattr(fn, "__annotations__", {}).get("return", Any)
    return Any if returns is Any else resolved(returns, fn, {})


class Docstring(NamedTuple):
    description: str
    arguments: dict[str, str]


def docstring_of(fn: Callable[..., Any]) -> Docstring:
    """The text without its list of arguments, and what that list says of each. Google, NumPy and Sphinx styles."""
    *outer, written = layers(fn)
    # The class of a callable object may only say how to build one, and a partial has the docstring of its class.
    candidates = [written, *outer] if getattr(written, "__name__", "") == "__call__" else [*outer, written]
    texts = (each.__doc__ for each in candidates if each.__doc__ and each.__doc__ != functools.partial.__doc__)
    text = inspect.cleandoc(next(texts, ""))
    arguments = {
        name.strip(): " ".join(param.description.split())
        for param in docstring_parser.parse(text).params
        if param.description
        for name in param.arg_name.split(",")
    }
    return Docstring(_ARGUMENT_LIST.sub("", text + "\n").strip() if arguments else text, arguments)
