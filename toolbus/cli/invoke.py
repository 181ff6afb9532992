"""Running one command, and turning what goes wrong into one line and an exit code."""

import asyncio
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import typer
from typer.core import TyperGroup

from toolbus.cli.arguments import refuse_empty_values
from toolbus.cli.exits import Exit
from toolbus.cli.logs import configure_logging
from toolbus.cli.terminal import complain
from toolbus_contracts.errors import BusUnavailable, ConfigError, RequestRejected, ToolbusError

log = logging.getLogger("toolbus.cli")
T = TypeVar("T")

_EXITS = {ConfigError: Exit.MISTAKE, BusUnavailable: Exit.UNAVAILABLE, RequestRejected: Exit.REJECTED}


def run_async(main: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop | None = None) -> T:
    return anyio.run(main, backend_options={"loop_factory": lambda: loop} if loop else {"use_uvloop": True})


def clean_up_on_sigterm() -> None:
    """Make SIGTERM unwind as Ctrl-C does, so that temporary files are removed."""
    # A shell starts a background job with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def load_command(name: str, module: str) -> Any:
    command = typer.main.get_command(importlib.import_module(f"toolbus.cli.{module}").app)
    if isinstance(command, TyperGroup) and name in command.commands:
        command = command.commands[name]
    command.params = [each for each in command.params if each.name not in ("install_completion", "show_completion")]
    refuse_empty_values(command)
    return command


def invoke(name: str, module: str, arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        configure_logging(logging.ERROR)
        code = load_command(name, module).main(
            arguments, f"toolbus {name}", standalone_mode=False, help_option_names=["--help", "-h"]
        )
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED
    except typer.Abort:
        return Exit.INTERRUPTED
    except typer.TyperException as error:
        said = error.format_message().rstrip(".")
        complain(f"{said}{'' if said.endswith('?') else '.'} See toolbus {name} --help.")
        return Exit.MISTAKE
    except ToolbusError as error:
        log.debug("The command failed.", exc_info=True)
        complain(str(error))
        return next((code for kind, code in _EXITS.items() if isinstance(error, kind)), Exit.FAILED)
    except OSError as error:
        log.debug("The command failed.", exc_info=True)
        complain(str(error))
        return Exit.FAILED
    return code if isinstance(code, int) else Exit.OK
