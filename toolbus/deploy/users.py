"""The kinds of user, and the rules for a list of them."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from toolbus.deploy.plan import ANY, User
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.subjects import NAME, NAME_RULE


def built_in() -> list[User]:
    """`system` belongs to the server's system account: it reads the servers' reports and cannot reach the bus."""
    return [User(name="core", kind="core"), User(name="system", kind="system")]


def app(name: str, approver: bool = False) -> User:
    return User(name=_checked(name, "an app"), kind="app", app=name, approver=approver)


def approver(name: str, app: str) -> User:
    """One that reads and answers the approvals of `app`, and makes no calls."""
    return User(name=_checked(name, "an approver"), kind="approver", approver=True, approves=_checked(app, "an app"))


def operator(name: str) -> User:
    return User(name=_checked(name, "an operator"), kind="operator", app=name, operator=name)


def worker(name: str, tools: Sequence[str] = (), events: Sequence[str] = (), calls: Sequence[str] = ()) -> User:
    """`events` and `calls` name other workers' tools that it may hear of, and that its flows may call. "*" is all."""
    _checked(name, "a worker")
    return User(name=name, kind="worker", worker=name, tools=_tools(tools), events=_tools(events), calls=_tools(calls))


def bridge(name: str, tools: Sequence[str] = (), app: str | None = None) -> User:
    _checked(name, "a bridge")
    return User(name=name, kind="bridge", app=_checked(app or name, "an app"), worker=name, tools=_tools(tools))


def named(users: Sequence[User], name: str) -> User:
    for user in users:
        if user.name == name:
            return user
    raise ConfigError(f"There is no user {name!r}. The users are {', '.join(user.name for user in users)}.")


def without(users: Sequence[User], names: Iterable[str]) -> list[User]:
    removed = {named(users, name) for name in names}
    for user in removed:
        if user.kind in ("core", "system"):
            raise ConfigError(f"The user {user.name!r} cannot be removed: every deployment needs it.")
    return [user for user in users if user not in removed]


def merged(users: Iterable[User], added: Iterable[User]) -> tuple[User, ...]:
    # Names are file names too, and some file systems ignore letter case.
    by_name = {user.name.lower(): user for user in users}
    for user in added:
        known = by_name.get(user.name.lower())
        by_name[user.name.lower()] = _extended(known, user) if known else user
    for user in by_name.values():
        owner = by_name.get(user.app.lower()) if user.app else None
        if user.kind == "bridge" and owner and owner.kind == "operator":
            raise ConfigError(f"The bridge {user.name!r} cannot call as {user.app!r}, which is an operator's name.")
    return tuple(by_name.values())


def _extended(known: User, user: User) -> User:
    if (known.name, known.kind) != (user.name, user.kind):
        raise ConfigError(f"The name {user.name!r} is taken by the {known.kind} user {known.name!r}. Choose another.")
    if user.app not in (known.app, user.name):
        raise ConfigError(f"The bridge {user.name!r} calls as the app {known.app!r}. Remove it to change that.")
    if user.approves != known.approves:
        raise ConfigError(
            f"The approver {user.name!r} answers for the app {known.approves!r}. Remove it to change that."
        )
    return replace(
        known,
        approver=known.approver or user.approver,
        tools=_tools(known.tools + user.tools),
        events=_tools(known.events + user.events),
        calls=_tools(known.calls + user.calls),
    )


def _tools(tools: Sequence[str]) -> tuple[str, ...]:
    if isinstance(tools, str):
        raise ConfigError(f"Give tools as a list, such as [{tools!r}].")
    return tuple(dict.fromkeys(tool if tool == ANY else _checked(tool, "a tool") for tool in tools))


def _checked(name: str, what: str) -> str:
    if not NAME.fullmatch(name):
        raise ConfigError(f"{name!r} cannot be the name of {what}: use {NAME_RULE}.")
    return name
