"""A tool's `retry=` option."""

import math
from dataclasses import dataclass

from toolbus_contracts.errors import ConfigError
from toolbus_contracts.tools import MAX_RETRY_ATTEMPTS, RetrySpec


@dataclass(frozen=True)
class Retry:
    """Has the bus run a failed call again: `@worker.tool(effect="write", retry=toolbus.Retry(attempts=5))`.

    Any tool is retried after `ToolError(retryable=True)`. A read or an idempotent tool is also retried after any other
    exception, and after a timeout. The call keeps its id and its lane, and holds no worker slot while it pauses.
    """

    attempts: int = 5
    """How often the tool runs at most, the first run included."""
    backoff: float = 0.5
    """Seconds before the second run. It doubles each time, and each pause is cut by up to half at random."""
    max_backoff: float = 60
    """The seconds at which it stops doubling."""

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or not 1 <= self.attempts <= MAX_RETRY_ATTEMPTS:
            raise ConfigError(f"Retry: attempts must be a whole number from 1 to {MAX_RETRY_ATTEMPTS}.")
        for name, seconds in (("backoff", self.backoff), ("max_backoff", self.max_backoff)):
            if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
                raise ConfigError(f"Retry: {name} must be a number of seconds, 0 or more.")


def spec_of(retry: object) -> RetrySpec | None:
    if retry is None:
        return None
    if not isinstance(retry, Retry):
        raise ConfigError("retry= must be a toolbus.Retry, such as toolbus.Retry(attempts=5).")
    # As floats, which is how the executor decodes them, so that both compute the same version of the tool.
    longest = float(max(retry.backoff, retry.max_backoff))
    return RetrySpec(attempts=retry.attempts, backoff=float(retry.backoff), max_backoff=longest)
