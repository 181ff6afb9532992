"""Keeping a sign-in's cookie from the other web servers of its host.

A browser sends a host's cookies to all of its ports, but only under the cookie's path. So each sign-in gets a root, a
random start for its paths, which no other server can guess.
"""

import re
import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

_ROOTED = re.compile(r"(/~[\w-]+)(/.*)?", re.DOTALL)


def new_root() -> str:
    """For example `/~Zk3vQ0aX9_bLw2Tn`."""
    return "/~" + secrets.token_urlsafe(12)


class Roots:
    """Moves the root out of a request's path, and into its scope as `root`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root, path = found.groups("/") if (found := _ROOTED.fullmatch(scope["path"])) else ("", scope["path"])
        await self._app({**scope, "root": root, "path": path}, receive, send)
