"""`toolbus permissions`: what each user needs, on a NATS that toolbus does not configure."""

import shlex
from typing import Annotated, Literal

import msgspec
import typer

from toolbus.cli import user_options as options
from toolbus.cli.terminal import as_json
from toolbus.deploy import users
from toolbus.deploy.config import key_user_config
from toolbus.deploy.permissions import permissions as permissions_of
from toolbus.deploy.plan import User

app = typer.Typer()


@app.command()
def permissions(
    apps: options.Apps = None,
    approvers: options.Approvers = None,
    workers: options.Workers = None,
    events: options.Events = None,
    calls: options.Calls = None,
    operators: options.Operators = None,
    bridges: options.Bridges = None,
    form: Annotated[
        Literal["config", "nsc", "json"],
        typer.Option("--format", help="For a server's config file, as nsc commands, or for scripts."),
    ] = "config",
    account: Annotated[str, typer.Option(metavar="NAME", help="The account in the nsc commands.")] = "TOOLBUS",
) -> None:
    """Print the NATS permissions of these users and of the core, for a NATS that you already run.

    It takes the user options of `toolbus init`, and writes no file. With none, it shows one user of each role.
    """
    named = options.read_users(apps, approvers, operators, workers, bridges)
    named += options.read_grants(events, calls, named)
    core = [user for user in users.built_in() if user.kind == "core"]
    listed = users.merged(core, named or _one_of_each())
    if form == "json":
        print(as_json([{"name": each.name, "role": each.role, **permissions_of(each)._asdict()} for each in listed]))
    elif form == "nsc":
        print("\n".join(_nsc_command(user, account) for user in listed))
    else:
        print("users: [", *(f"  # {_file_of(user)}\n{key_user_config(user)}" for user in listed), "]", sep="\n")


def _one_of_each() -> list[User]:
    return [
        users.app("APP"),
        users.approver("APPROVER", "APP"),
        users.worker("WORKER", ["TOOL"]),
        users.bridge("BRIDGE", ["BROWSER_TOOL"], "APP"),
        users.operator("OPERATOR"),
    ]


def _nsc_command(user: User, account: str) -> str:
    publish, subscribe = permissions_of(user)
    who = ["--account", account, "--name", user.name]
    return shlex.join(
        ["nsc", "add", "user", *who, "--allow-pub", ",".join(publish), "--allow-sub", ",".join(subscribe)]
    )


def _file_of(user: User) -> str:
    fields = {"urls": ["tls://HOST:4222"], "user": user.name, "key_file": f"{user.name}.nk", **user.role}
    return f"{user.name}.json: {msgspec.json.format(msgspec.json.encode(fields), indent=0).decode()}"
