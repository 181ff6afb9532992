"""The `toolbus` command. Only the module of the command that was asked for is loaded, so that each starts quickly."""

import sys
from typing import NamedTuple, NoReturn

from toolbus.cli.exits import Exit
from toolbus.cli.terminal import complain


class Entry(NamedTuple):
    """`module` is in this package, and its `app` is the command or holds one of that name."""

    module: str
    summary: str


SECTIONS: dict[str, dict[str, Entry]] = {
    "Run": {
        "demo": Entry("demo", "See the whole product on a small shop, with nothing to set up."),
        "dev": Entry("dev", "Run nats-server and the core actors, for development."),
        "worker": Entry("worker", "Run a worker."),
        "serve": Entry("serve", "Run core actors against an existing NATS."),
        "bridge": Entry("bridge", "Serve a bridge, through which a model drives a web page."),
        "mcp": Entry("mcp", "Serve tools to an MCP client."),
    },
    "Work with calls": {
        "call": Entry("call", "Call a tool."),
        "calls": Entry("calls", "List calls, show one call's history, or export the audit trail."),
        "tools": Entry("tools", "List the tools, or show one."),
        "models": Entry("models", "List the live models, with their health and load."),
        "approve": Entry("decisions", "Let a call that waits for approval run."),
        "deny": Entry("decisions", "End a call that waits for approval."),
        "cancel": Entry("decisions", "Stop a call, as far as that is safe."),
        "resolve": Entry("decisions", "Record how an unknown call really ended."),
        "signal": Entry("decisions", "Give a flow a value that it waits for."),
        "resume": Entry("decisions", "Let a paused flow try again."),
        "erase": Entry("erase", "Erase all that the bus holds about one principal."),
        "artifacts": Entry("artifacts", "Put, get, list and remove stored files."),
    },
    "Operate": {
        "console": Entry("console", "Serve the web console: approvals, calls, tools and plots."),
        "init": Entry("init", "Write nats-server config and credentials."),
        "permissions": Entry("permissions", "Print what each user needs on a NATS that you already run."),
        "doctor": Entry("doctor", "Check that a bus can serve calls safely."),
        "redeliver": Entry("redeliver", "Give a handler the events that were set aside."),
        "retire": Entry("retire", "Remove tools and handlers that are gone from the code."),
        "policy": Entry("policy", "Check a policy, and explain what it decides for a call."),
        "limits": Entry("limits", "Show how much of each limit is in use, and by whom."),
        "backup": Entry("backup", "Copy the journal and the artifacts into one file."),
        "restore": Entry("backup", "Put a backup on a bus whose core actors are stopped."),
        "recover": Entry("recover", "Let a bus go on that stopped because NATS lost commits."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}


def main() -> NoReturn:
    try:
        code = _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    sys.exit(int(code))


def _dispatch(arguments: list[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name == "help" and rest:
        name, rest = rest[0], [*rest[1:], "--help"]
    if name in ("--help", "-h", "help"):
        print(overview())
    elif name in ("--version", "-V"):
        from importlib.metadata import version

        print(f"toolbus {version('toolbus')}")
    elif name in COMMANDS:
        from toolbus.cli.invoke import invoke

        return invoke(name, COMMANDS[name].module, rest)
    else:
        from difflib import get_close_matches

        close = get_close_matches(name.lower(), COMMANDS, 1)
        complain(
            f"There is no command {name!r}. " + (f"Did you mean {close[0]!r}?" if close else "See toolbus --help.")
        )
        return Exit.MISTAKE
    return Exit.OK


def overview() -> str:
    width = max(map(len, COMMANDS))
    lines = ["Usage: toolbus COMMAND [OPTIONS]", "", "Check, record and run the tool calls of AI agents, once."]
    for title, section in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {name:<{width}}  {entry.summary}" for name, entry in section.items())]
    return "\n".join([*lines, "", "toolbus COMMAND --help tells more, and toolbus --version the version."])
