"""A worker whose tools return, raise and report the secret that they are given."""

import logging
import threading

import anyio

import toolbus

worker = toolbus.Worker("vault", concurrency=1)
log = logging.getLogger("vault")


@worker.tool(effect="read")
def echo(secret: str, ctx: toolbus.Context) -> str:
    """Return the secret, in a thread."""
    log.warning("Echoing.")
    ctx.progress(secret)
    return f"{secret}-out"


@worker.tool(effect="read")
async def crash(secret: str) -> None:
    """Raise with the secret."""
    raise RuntimeError(secret)


@worker.tool(effect="read")
async def decline(secret: str) -> None:
    """Refuse with the secret, under a code of its own."""
    raise toolbus.ToolError(secret, code="no-stock")


@worker.tool(effect="read")
async def hold() -> None:
    """Keep the worker's only slot."""
    await anyio.sleep_forever()


@worker.tool(effect="write")
async def block(ctx: toolbus.Context) -> None:
    """Block the event loop until the call is cancelled."""
    log.warning("Blocking.")
    while not ctx.cancelled:
        threading.Event().wait(0.02)


@worker.tool(effect="read")
async def weigh(secret: str) -> int:
    """A flow's child."""
    return len(secret)


@worker.flow(effect="read", tools=["weigh"])
async def inspect(secret: str, flow: toolbus.Flow) -> int:
    """Call a tool after a wait."""
    await flow.sleep(0.05)
    return (await flow.call("weigh", {"secret": secret})).unwrap()


async def write(request: toolbus.ModelRequest) -> toolbus.ModelReply:
    text = request.input["prompt"]
    return toolbus.ModelReply(text=text, finish_reason="tool-calls", input_tokens=7, output_tokens=3)


settings = ["temperature", "max_output_tokens", "stop_sequences"]
worker.add_model(
    toolbus.Model(write, provider="acme", model="small", capabilities=["text-generation"], parameters=settings)
)
