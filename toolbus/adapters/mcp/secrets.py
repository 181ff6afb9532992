"""Keeping the passwords of an MCP config out of results, errors and logs."""

import base64
import itertools
import json
import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from toolbus.adapters.mcp.config import ServerConfig

_MASK = "***"
_USERINFO = re.compile(r"://([^/@:\s]*)(?::([^/\s]*))?@")
_ASSIGNMENT = re.compile(r"([\w-]+)=([^&;#\s]+)")
_SECRET_NAME = re.compile(
    r"password|passphrase|secret"
    r"|(passwd|pwd|token|key|auth|authorization|credentials?|cookie|signature|(\b|_)(pass|pat|sig))$",
    re.IGNORECASE,
)
# With such a word elsewhere in its name, the value decides: API_KEY_LIVE holds a secret, and TOKEN_FILE a path.
_MAYBE_SECRET_NAME = re.compile(r"token|key|auth(?!or)|credential", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)\w[\w+/=.-]{15,}")
_BEARER = re.compile(r"\bBearer +([\w+/=.~-]{6,})")
# A whole argument, as in `-e PASSWORD=a#b` and `--header "Authorization: Basic ..."`.
_NAMED_ARGUMENT = re.compile(r"([\w-]+)[=:] *(.+)")
_JSON_FIELD = re.compile(r'"([\w-]+)"\s*:\s*"((?:[^"\\]|\\.)*)"')
_NAME_BEFORE = re.compile(r"""([\w-]+)(?:[\\"' ]*[:=]| )[\\"' ]*(?:(?:Bearer|Basic|Token) )?$""")
_PATH_TOKEN = re.compile(r"/(?=[^/]*\d)([\w%=~-]{20,})")
_LIBRARIES = ("mcp", "httpx", "httpcore", "client")
# A shorter one, such as "postgres", is also an ordinary word, and masking it would falsify outputs.
_DISTINCT_CHARS = 12


class Secrets:
    """The secrets of all servers in a config, in each form in which they may be printed."""

    def __init__(self, servers: Iterable[ServerConfig]) -> None:
        forms = {form for server in servers for secret in _secrets_of(server) for form in _forms(secret) if form}
        longest_first = sorted(forms, key=len, reverse=True)
        self._anywhere = _any_of(re.escape(form) for form in longest_first)
        self._short = {form for form in forms if len(form) < _DISTINCT_CHARS}
        self._short_values = _any_of(
            rf"(?<!\w){re.escape(form)}(?!\w)" for form in longest_first if form in self._short
        )
        self._in_outputs = _any_of(
            re.escape(form) if len(form) >= _DISTINCT_CHARS else f"(?<=:){re.escape(form)}(?=@)"
            for form in longest_first
        )

    def mask(self, text: str) -> str:
        """For errors and logs."""
        return self._anywhere.sub(_MASK, text)

    def mask_output(self, value: Any) -> Any:
        """For results. A short secret is masked only in a URL, or after a name that suggests a secret."""
        if isinstance(value, dict):
            return {
                self.mask_output(name): _MASK if self._is_short_secret(name, item) else self.mask_output(item)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.mask_output(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._short_values.sub(self._masked_if_named, self._in_outputs.sub(_MASK, value))

    def _is_short_secret(self, name: str, value: object) -> bool:
        return isinstance(value, str) and value in self._short and bool(_SECRET_NAME.search(name))

    def _masked_if_named(self, found: re.Match[str]) -> str:
        named = _NAME_BEFORE.search(found.string[max(0, found.start() - 64) : found.start()])
        return _MASK if named and _SECRET_NAME.search(named[1]) else found[0]

    def describe(self, error: BaseException) -> str:
        """An error's type and masked text."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self.mask(f"{type(error).__name__}: {error}".removesuffix(": "))

    @contextmanager
    def masking_logs(self) -> Iterator[None]:
        """The MCP and HTTP libraries log URLs. A filter on a logger would miss the records of its children."""
        make_record = logging.getLogRecordFactory()

        def make_masked(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            if record.name and record.name.startswith(_LIBRARIES):
                record.msg, record.args = self.mask(record.getMessage()), None
                if record.exc_info:
                    record.exc_text = self.mask("".join(traceback.format_exception(*record.exc_info)))
                    record.exc_info = None
            return record

        logging.setLogRecordFactory(make_masked)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


def _forms(secret: str) -> Iterator[str]:
    """As it stands in the config, in a URL, and in the JSON or Python text that a server prints."""
    for form in (secret.strip(), unquote(secret.strip())):
        yield from (form, quote(form, safe=""), json.dumps(form)[1:-1], repr(form)[1:-1])


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")


def _secrets_of(server: ServerConfig) -> Iterator[str]:
    named = [*server.env.items(), *server.headers.items(), *server.variables.items()]
    named += [(flag, value) for flag, value in itertools.pairwise(server.args) if re.fullmatch(r"-[\w-]+", flag)]
    named += [(found[1], found[2]) for argument in server.args if (found := _NAMED_ARGUMENT.fullmatch(argument))]
    for text in (server.target, *server.args, *server.env.values(), *server.headers.values()):
        named += _ASSIGNMENT.findall(text) + _JSON_FIELD.findall(text)
        yield from _BEARER.findall(text)
        for user, password in _USERINFO.findall(text):
            yield password or user
            yield base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
        if text.startswith(("http://", "https://")):
            yield from _PATH_TOKEN.findall(text.partition("//")[2])
    for name, value in named:
        # A short value is a switch, such as "false".
        if _SECRET_NAME.search(name) and len(value) > 5 and name != "PWD" and not value.startswith("--"):
            yield from (value, re.sub(r"^(Bearer|Basic|Token) +", "", value, flags=re.IGNORECASE))
        elif _MAYBE_SECRET_NAME.search(name) and _RANDOM.fullmatch(value):
            yield value
