"""The options that name users and their rights, for `toolbus init` and `toolbus permissions`."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from toolbus.deploy import users
from toolbus.deploy.plan import User
from toolbus_contracts.errors import ConfigError


def user_option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Users (each option can be repeated)")


Names = list[str] | None
Apps = Annotated[Names, user_option("--app", "NAME", "A backend that makes calls.")]
Approvers = Annotated[
    Names,
    user_option("--approver", "NAME[@APP]", "An app that may approve its own calls. With @APP, it only answers APP's."),
]
Workers = Annotated[Names, user_option("--worker", "NAME=TOOL,...", "A worker and its tools, or * for any.")]
Events = Annotated[
    Names, user_option("--events", "WORKER=TOOL,...", "Let a worker read other tools' events and results.")
]
Calls = Annotated[Names, user_option("--calls", "WORKER=TOOL,...", "Let a worker's flows call other workers' tools.")]
Operators = Annotated[Names, user_option("--operator", "NAME", "Sees and decides every app's calls.")]
Bridges = Annotated[
    Names, user_option("--bridge", "NAME[@APP][=TOOL,...]", "A bridge, the app it calls as, its browser tools.")
]


def names(given: Iterable[str] | None) -> list[str]:
    """The items of options that may each hold several, between commas."""
    return [name.strip() for text in given or () for name in text.split(",") if name.strip()]


def read_users(apps: Names, approvers: Names, operators: Names, workers: Names, bridges: Names) -> list[User]:
    return [
        *(users.app(name) for name in names(apps)),
        *(_approver(text) for text in names(approvers)),
        *(users.operator(name) for name in names(operators)),
        *(users.worker(*_name_and_tools("--worker", text)) for text in workers or ()),
        *(_bridge(text) for text in bridges or ()),
    ]


def read_grants(events: Names, calls: Names, known: Sequence[User]) -> list[User]:
    """Further rights for workers among the `known` users, to be merged with them."""

    def read(flag: str, text: str) -> tuple[str, list[str]]:
        name, tools = _name_and_tools(flag, text)
        if not any(user.name == name and user.kind == "worker" for user in known):
            raise ConfigError(f"{flag} names {name!r}, which is not a worker. Add it with --worker NAME=TOOLS.")
        return name, tools

    return [
        *(users.worker(name, events=tools) for name, tools in (read("--events", text) for text in events or ())),
        *(users.worker(name, calls=tools) for name, tools in (read("--calls", text) for text in calls or ())),
    ]


def _name_and_tools(flag: str, text: str) -> tuple[str, list[str]]:
    name, equals, tools = text.partition("=")
    if not equals:
        raise ConfigError(f"{flag} {text!r} lists no tools. Write {flag} NAME=tool1,tool2.")
    return name.strip(), names([tools])


def _approver(text: str) -> User:
    name, at, app = text.partition("@")
    return users.approver(name.strip(), app.strip()) if at else users.app(name, approver=True)


def _bridge(text: str) -> User:
    who, _, tools = text.partition("=")
    name, _, app = who.partition("@")
    return users.bridge(name.strip(), names([tools]), app.strip() or None)
