"""What every request must pass, and the headers that every response gets."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolbus.deploy.nodes import ip_address

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, origin: str | None) -> None:
        self._app = app
        self._origin = origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        problem = self._problem(scope["method"], Headers(scope=scope))
        await (PlainTextResponse(problem, 403) if problem else self._app)(scope, receive, send_with_headers)

    def _problem(self, method: str, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            return "The console does not answer under this host name. Start it with --public-url."
        # Another port of the same host counts as the same site, and gets the cookie, so the origin must match.
        foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none") or (
            headers.get("origin", f"http://{host}") not in (f"http://{host}", self._origin)
        )
        if foreign and method not in ("GET", "HEAD"):
            return "The console takes forms only from its own pages. Behind a proxy, start it with --public-url."
        return None

    def _is_ours(self, host: str) -> bool:
        """Any other name may be one that a foreign site has pointed at this machine."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        return name == "localhost" or bool(ip_address(name)) or self._origin in (f"http://{host}", f"https://{host}")
