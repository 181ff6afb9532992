"""The options of a tool. A new one is declared here, and read where `definition.py` builds the tool."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, TypedDict

from toolbus_actors.worker.context import Context
from toolbus_actors.worker.tools.retry import Retry
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.tools import Effect

ModelOutput = Callable[[Any], Any]


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `Worker.tool` and `Worker.add_tool`. Only `effect` must be given."""

    effect: Effect | None
    """What a call does: "read", "write" or "destructive". Without a policy, a destructive call waits for approval."""

    name: str | None
    """What callers and models call the tool. By default, the function's name."""

    description: str | None
    """What a model reads about the tool. By default, the function's docstring."""

    timeout: float | None
    """Seconds from the start of an attempt to its deadline; 60 by default. A caller can shorten it."""

    idempotent: bool
    """Running the tool twice is harmless, so it may be interrupted, and is run again if its worker dies."""

    lane: str | None
    """Calls in one lane run one at a time, in order.

    "order:{order_id}" makes a lane for each value of that input field, and None runs calls in parallel. By default a
    read has no lane, and any other tool takes that of the session.
    """

    once: str | None
    """A business id such as "refund:{order_id}". A later call with the same id does not run the tool again.

    It holds across the app. Here and in `lane`, `{ctx.principal}`, `{ctx.session}` and `{ctx.claims.NAME}` narrow that.
    """

    retry: Retry | None
    """Run a failed call again where that is safe, as in `toolbus.Retry(attempts=5, backoff=0.5)`."""

    reconcile: Callable[[dict[str, Any], Context], Any] | None
    """`reconcile(input, ctx)` asks the outside system how an `unknown` call ended. It may be async.

    It returns the call's output if the effect happened, and raises `ToolError` if it did not. After a retryable
    `ToolError`, or any other exception, it is asked again later.
    """

    model_output: ModelOutput | None
    """A function from the tool's output to what a model sees of it, in `result.for_model()`."""


def check_names(options: Mapping[str, object]) -> None:
    """Python does not check the names in `**options`, and a misspelt `once=` must not be passed over."""
    known = list(ToolOptions.__annotations__)
    for name in options:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]}=?" if close else f"The options are: {', '.join(known)}."
            raise ConfigError(f"there is no option {name}=. {advice}")
