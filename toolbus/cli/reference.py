"""The reference of the command line, made from the commands themselves."""

import inspect
from collections.abc import Iterator
from typing import Any

from typer.core import TyperGroup

from toolbus.cli import SECTIONS
from toolbus.cli.exits import MEANINGS
from toolbus.cli.invoke import load_command

_INTRODUCTION = """\
# Command line

<!-- Written by scripts/generate. Change the commands, not this page. -->

`toolbus COMMAND --help` gives the same text, `toolbus --version` the version, and `python -m toolbus` is `toolbus`.

Results go to standard output; logs, notes and errors go to standard error. An error is one line, and
`TOOLBUS_LOG_LEVEL=debug` adds its traceback. Control codes in text from models, tools or users are shown as escapes.
A JSON file may be UTF-8 or UTF-16, with or without a byte order mark. An empty argument, as a variable that is not set
leaves it, is refused, except for `--reason`, `--message` and `--per`.

A service prints a line that starts with `ready` once it works. SIGTERM or Ctrl-C stops it in good order, and a second
signal stops it at once.
"""


def cli_reference() -> str:
    entries = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
    lines = [_INTRODUCTION, "| Command | Does |", "| --- | --- |"]
    lines += [f"| [`{name}`](#toolbus-{name}) | {entry.summary} |" for name, entry in entries.items()]
    lines += ["", "## Exit codes", "", "| Code | Meaning |", "| --- | --- |"]
    lines += [f"| {code.value} | {meaning} |" for code, meaning in MEANINGS.items()]
    for name, entry in entries.items():
        lines += _describe(f"toolbus {name}", load_command(name, entry.module))
    return "\n".join(lines) + "\n"


def _describe(path: str, command: Any, level: int = 2) -> Iterator[str]:
    yield from ("", f"{'#' * level} {path}", "", inspect.cleandoc(command.help or ""))
    if isinstance(command, TyperGroup):
        for name, each in command.commands.items():
            yield from _describe(f"{path} {name}", each, level + 1)
        return
    shown = [each for each in command.params if not each.hidden]
    usage = [_argument(each) for each in shown if each.param_type_name == "argument"]
    usage += ["[OPTIONS]"] if len(usage) < len(shown) else []
    yield from ("", "```text", " ".join([path, *usage]), "```")
    if shown:
        yield from ("", "| Argument or option | Meaning |", "| --- | --- |")
        for each in shown:
            yield "| " + " | ".join(text.replace("|", "\\|") for text in (f"`{_name(each)}`", _meaning(each))) + " |"


def _argument(parameter: Any) -> str:
    name = _name(parameter)
    return (name if parameter.required else f"[{name}]") + ("..." if parameter.nargs == -1 else "")


def _name(parameter: Any) -> str:
    value: str = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _meaning(parameter: Any) -> str:
    parts = [parameter.help or ""]
    if parameter.required and parameter.param_type_name == "option":
        parts.append("Required.")
    if parameter.default:
        parts.append("On by default." if parameter.default is True else f"Default: `{parameter.default}`.")
    if parameter.envvar:
        parts.append(f"Also `{parameter.envvar}`.")
    return " ".join(parts).strip()
