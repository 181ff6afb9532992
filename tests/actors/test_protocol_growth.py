"""A later core may add fields to what it sends. Requests stay strict."""

import json

import pytest

from tests.promises.harness import Shop
from toolbus_actors.executor.store import writer
from toolbus_contracts.calls import CallRequest
from toolbus_contracts.wire import BadMessage, Decoder, encode

# These hold what a user sent, or are keyed by names.
AS_SENT = ("input", "output", "claims", "input_schema", "output_schema", "provenance")


def grown(value):
    if isinstance(value, list):
        return [grown(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {name: each if name in AS_SENT else grown(each) for name, each in value.items()} | {"from_next_year": 1}


async def test_apps_and_workers_pass_over_new_fields_in_answers_and_orders(testbed, monkeypatch):
    send = writer.Writer.send
    monkeypatch.setattr(
        writer.Writer,
        "send",
        lambda self, to, message, *rest: send(self, to, grown(json.loads(encode(message))), *rest),
    )
    shop = Shop()
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    assert (await session.call("write", {"name": "a"})).output == "a"
    declined = await session.call("write", {"name": "declined"})
    assert declined.error.code == "declined"
    assert len((await bus.history(declined.call_id)).records) == 3
    assert [call.tool for call in await bus.calls()] == ["write", "write"]
    assert len(await session.definitions()) == len(Shop.TOOLS)
    assert (await anext(bus.events())).type == "call.accepted"
    assert [worker.worker for worker in (await bus.status()).workers] == ["shop"]


def test_a_request_leaves_out_its_defaults_and_is_refused_for_an_unknown_field():
    request = CallRequest(request_id="r", principal="p", session="s", scope=[], tool="t", key="k")
    sent = json.loads(encode(request))
    assert sent.keys() == {"type", "request_id", "principal", "session", "scope", "tool", "key"}
    with pytest.raises(BadMessage, match="needs_aproval"):
        Decoder(CallRequest)(json.dumps(sent | {"needs_aproval": True}).encode())
