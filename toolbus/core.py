"""Running core actors in this process."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskStatus

from toolbus.deploy.checks import server_problem
from toolbus_actors.artifacts.actor import ArtifactStore
from toolbus_actors.artifacts.space import reserve_space
from toolbus_actors.authorizer.actor import Authorizer
from toolbus_actors.authorizer.announcing import require_policy, warn_if_policy_is_required
from toolbus_actors.authorizer.policy import DefaultPolicy, PolicySource, load_policy
from toolbus_actors.executor.actor import Executor
from toolbus_actors.router.actor import Router
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import Link, open_link
from toolbus_actors.runtime.tasks import running, task_group
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings

log = logging.getLogger("toolbus")

ACTORS = ("router", "authorizer", "executor", "artifacts")


class Actor(Protocol):
    async def run(self, *, task_status: TaskStatus[None]) -> None: ...


class Core:
    """The actors that one process runs, on one link. With `remember_policy`, the bus will require a policy."""

    def __init__(
        self,
        credentials: Credentials,
        settings: Settings,
        folder: Path,
        actors: Iterable[str] = ACTORS,
        policy: PolicySource = None,
        *,
        must_flush: bool = False,
        remember_policy: bool = False,
    ) -> None:
        names = list(dict.fromkeys(actors))
        if unknown := [name for name in names if name not in ACTORS]:
            raise ConfigError(f"There is no actor {unknown[0]!r}. They are: {', '.join(ACTORS)}.")
        if not credentials.core:
            raise ConfigError(f"The credentials of {credentials.user!r} are not the core's.")
        self._credentials = credentials
        self._settings = settings
        self._must_flush = must_flush
        # Before connecting, so that a broken policy stops the start at once.
        rules = load_policy(policy, settings) if "authorizer" in names else None
        self._has_no_policy = rules is not None and policy is None
        self._remember_policy = remember_policy and rules is not None and not isinstance(rules, DefaultPolicy)
        makers: dict[str, Callable[[Link], Actor]] = {
            "router": lambda link: Router(link, settings),
            "executor": lambda link: Executor(link, settings, folder / "index"),
            "artifacts": lambda link: ArtifactStore(link, settings),
        }
        if rules is not None:
            makers["authorizer"] = lambda link: Authorizer(link, rules, settings)
        self._makers = {name: makers[name] for name in names}

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with open_link(self._credentials, "+".join(self._makers)) as link, task_group() as tasks:
            check = partial(server_problem, trust_unknown=self._settings.trust_flushing)
            if self._must_flush and (problem := await link.uninterrupted(check)):
                raise ConfigError(problem)
            if "executor" in self._makers:
                # Or a new journal could take all the room of a small server.
                await reserve_space(link, self._settings)
            for make in self._makers.values():
                await tasks.start(make(link).run)
            if self._remember_policy:
                await tasks.start(require_policy, link)
            elif self._has_no_policy:
                tasks.start_soon(warn_if_policy_is_required, link)
            task_status.started()
            await anyio.sleep_forever()

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        async with running(self.run):
            yield
