"""`toolbus worker`: run the worker that a file or module defines."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from toolbus.cli.options import Creds, MonitorAt, Url
from toolbus.cli.reloading import follow_parent, run_reloading
from toolbus.cli.service import Service, run_service
from toolbus.cli.worker_source import load_on_loop, load_worker
from toolbus_actors.runtime.modules import import_root
from toolbus_contracts.errors import ConfigError

app = typer.Typer()


@app.command()
def worker(
    source: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="FILE.py, FILE.py:name, module or module:name.")
    ] = None,
    mcp: Annotated[
        Path | None,
        typer.Option(metavar="CONFIG", help="Serve the tools of the MCP servers in this mcpServers JSON file."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The worker's name, with --mcp. Default: mcp.")] = None,
    drain: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="The longest wait for running calls when stopping."),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Start again when a Python file or the MCP config changes.")
    ] = False,
    monitor: MonitorAt = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Run a worker. It prints `ready` once its tools can be called.

    SIGTERM or Ctrl-C lets running calls finish first. A second signal stops it at once.
    """
    if (source is None) == (mcp is None):
        raise ConfigError("Give either SOURCE or --mcp CONFIG. See toolbus worker --help.")
    if source is not None and name is not None:
        raise ConfigError(f"--name goes only with --mcp. To pick a worker, write {source}:{name}.")
    if reload and not follow_parent():
        config = mcp and mcp.resolve()
        home = config.parent if config else import_root(source or "")
        if not home.is_dir():
            raise ConfigError(f"There is no folder {home}.")
        return run_reloading([Path.cwd(), home], config)
    defined, loop = (None, None) if source is None else load_on_loop(lambda: load_worker(source))

    async def start(service: Service) -> str:
        if (found := defined) is None:
            from toolbus.adapters.mcp import mcp_worker

            assert mcp is not None
            found = await service.enter(mcp_worker(mcp, name=name or "mcp"))
        # The garbage collector need not walk all that was imported, again and again.
        gc.collect()
        gc.freeze()
        await service.enter(found.serve(url, creds, drain=drain))
        served = [*found.tools, *(f"{handler} (handler)" for handler in found.handlers)]
        return f"worker {found.name} with {', '.join(served)}"

    run_service(start, monitor, loop)
