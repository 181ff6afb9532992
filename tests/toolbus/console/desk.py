"""Flows, an agent and an event handler, for the console to show."""

import enum
import json
import uuid

import msgspec

import toolbus


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(msgspec.Struct):
    street: str
    floor: int
    speed: Speed
    ring: bool = True
    note: str | None = None


async def _talk(request: toolbus.ModelRequest) -> toolbus.ModelReply:
    used = {"input_tokens": 1200, "output_tokens": 30, "cost": 0.1}
    if (last := request.messages[-1])["role"] == "tool":
        return toolbus.ModelReply(text=f"I found this:\n{last['content']}", finish_reason="stop", **used)
    call = {"id": "1", "name": "lookup_order", "arguments": json.dumps({"order_id": last["content"].split()[-1]})}
    return toolbus.ModelReply(text="Let me look.", tool_calls=[call], **used)


def desk(mailed: list[str]) -> toolbus.Worker:
    """Its handler fails on a call's event for as long as `mailed` is empty."""
    worker = toolbus.Worker("desk")
    takes = ["system", "messages", "tools"]
    worker.add_model(
        toolbus.Model(
            _talk, provider="acme", model="talker", capabilities=["text-generation"], parameters=takes, rank=9
        )
    )

    @worker.flow(effect="write", tools=["lookup_order", "refund_order"])
    async def take_back(order_id: str, cents: int, flow: toolbus.Flow) -> int:
        """Check an order and refund it."""
        await flow.call("lookup_order", {"order_id": order_id})
        return (await flow.call("refund_order", {"order_id": order_id, "amount_cents": cents})).unwrap()

    @worker.flow(effect="write", tools=["take_back", "lookup_order", "refund_order"], once="exchange:{order_id}")
    async def exchange(order_id: str, flow: toolbus.Flow) -> list[Address]:
        """Take an order back, and send two new parcels."""
        await flow.step("label", lambda: f"label for {order_id}")
        await flow.call("take_back", {"order_id": order_id, "cents": 500})
        return [await flow.wait("address", Address, prompt=f"Where should {order_id} go?", timeout=3600) for _ in "12"]

    @worker.flow(effect="write", tools=["refund_order"])
    async def careless(order_id: str, flow: toolbus.Flow) -> None:
        """Each run asks for another write, so a replay pauses."""
        await flow.call("refund_order", {"order_id": order_id, "amount_cents": 300, "note": uuid.uuid4().hex})
        await flow.wait("go")

    @worker.flow(effect="read", tools=[])
    async def count(steps: int, flow: toolbus.Flow) -> None:
        """Take many steps."""
        for number in range(steps):
            await flow.step(f"number-{number}", int)

    @worker.flow(effect="read", tools=["text-generation", "lookup_order"])
    async def support(question: str, flow: toolbus.Flow) -> str:
        """Answer a customer."""
        return await flow.agent(question, instructions="You assist a shop.", model="talker")

    @worker.on("call.succeeded", tool="print_label")
    async def mail_label(event: toolbus.Event) -> None:
        if not mailed:
            raise ConnectionError("The mail server is down.")
        mailed.append(event.call_id)

    return worker
