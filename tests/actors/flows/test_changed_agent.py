"""An agent whose instructions are changed while it waits."""

import pytest
from pydantic_ai import Agent

import toolbus
from tests.actors.flows.test_agent import calling
from tests.actors.models.talker import talker
from toolbus.adapters.pydantic_ai import FlowToolset, ToolbusModel


def instructed(kind, instructions):
    async def order(flow: toolbus.Flow) -> str:
        if kind == "ours":
            return await flow.agent("Go.", instructions=instructions)
        agent = Agent(ToolbusModel(flow), instructions=instructions, toolsets=[FlowToolset(flow)])
        return (await agent.run("Go.")).output

    return order


@pytest.mark.parametrize("kind", ["ours", "theirs"])
async def test_changed_instructions_pause_an_agent_before_it_repeats_a_write_in_other_words(orders, kind):
    steps = [("do", '{"name": "a"}'), ("erase", '{"name": "b"}'), ("do", '{"name": "a, in other words"}')]
    model, models = talker("m", *map(calling, steps)), toolbus.Worker("models")
    models.add_model(model)
    tools = ["text-generation", "do", "erase"]
    bus = await orders.start(instructed(kind, "Be kind."), tools=tools)
    await orders.testbed.add_worker(models)
    call = await orders.order()

    await orders.deploy(instructed(kind, "Be brief."), tools=tools)
    await bus.approve(call.waiting_for[0].call_id, by="olga")
    assert ((await orders.reaches(call, "paused")).error.code, orders.done) == ("flow-diverged", ["a", "b"])

    await orders.deploy(instructed(kind, "Be kind."), tools=tools)
    assert ((await orders.reaches(call, "succeeded")).output, orders.done) == ("ok", ["a", "b"])
    asked = [(request.input["system"], len(request.messages)) for request in model.run.requests]
    assert asked == [("Be kind.", 1), ("Be kind.", 3), ("Be brief.", 1), ("Be kind.", 5)]
