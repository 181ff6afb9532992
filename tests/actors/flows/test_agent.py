"""`flow.agent`, and a pydantic-ai agent in a flow. tests/chaos/test_long_agent.py has the crashes."""

import json

import anyio
import pytest
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import toolbus
from tests.actors.models.talker import EVERYTHING, TEXT, talker
from toolbus import ModelError, ModelReply
from toolbus.adapters.pydantic_ai import FlowToolset, ToolbusModel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


def calling(*calls):
    return ModelReply(tool_calls=[{"id": "", "name": name, "arguments": arguments} for name, arguments in calls])


async def ours(flow):
    return await flow.agent(
        "Refund me.", instructions="You assist a shop.", max_steps=3, max_output_tokens=9, model="m"
    )


async def theirs(flow):
    agent = Agent(ToolbusModel(flow), instructions="You assist a shop.", toolsets=[FlowToolset(flow)])
    async with agent.run_stream(["Refund me.", BinaryContent(PNG, media_type="image/png")]) as run:
        return await run.get_output()


@pytest.fixture
def run(testbed):
    async def run(agent, model):
        worker, run.refunds = toolbus.Worker("shop"), []
        worker.add_model(model)

        @worker.tool(effect="write")
        async def refund(cents: int) -> str:
            """Give money back."""
            run.refunds.append(cents)
            return f"refunded {cents}"

        @worker.flow(effect="write", tools=["text-generation", "refund"])
        async def support(flow: toolbus.Flow) -> str:
            """Answer a customer."""
            return await agent(flow)

        run.bus = await testbed.start(worker)
        return await run.bus.session("chat", principal="ann", tools=["support"]).call("support")

    return run


@pytest.mark.parametrize("agent", [ours, theirs])
async def test_an_agent_is_told_each_calls_result_and_outlasts_a_providers_outage(run, agent):
    calls = [("refund", '{"cents": 5}'), ("refund", '{"cents": '), ("text-generation", '{"prompt": "p"}')]
    model = talker("m", calling(*calls), ModelError("model-unavailable"), ModelReply(text="Done."))
    result = await run(agent, model)
    assert (result.unwrap(), run.refunds, len(model.run.requests)) == ("Done.", [5], 3)
    last = model.run.requests[-1]
    done, malformed, not_offered = (each["content"] for each in last.messages if each["role"] == "tool")
    assert (done, "invalid-input" in malformed, "not available" in not_offered or "Unknown" in not_offered) == (
        "refunded 5",
        True,
        True,
    )
    assert (last.input["system"], [tool["function"]["name"] for tool in last.input["tools"]]) == (
        "You assist a shop.",
        ["refund"],
    )
    refund = (await run.bus.calls(parent=result.call_id, tool="refund", state="succeeded"))[0]
    assert (await run.bus.wait(refund.call_id)).provenance.model == "m"


@pytest.mark.parametrize("agent", [ours, theirs])
async def test_a_model_that_refuses_after_a_write_fails_the_flow_with_a_warning(run, agent):
    result = await run(agent, talker("m", calling(("refund", '{"cents": 5}')), ModelError("model-refused")))
    assert (result.state, result.error.code, result.error.retryable) == ("failed", "model-refused", False)
    assert "must not be repeated" in json.dumps(result.for_model())


async def test_an_agent_that_runs_out_of_steps_starts_no_call_that_it_could_not_report(run):
    model = talker("m", *(calling(("refund", f'{{"cents": {cents}}}')) for cents in range(5)))
    result = await run(ours, model)
    assert (result.error.code, run.refunds) == ("agent-out-of-steps", [0, 1])
    assert [request.input["max_output_tokens"] for request in model.run.requests] == [9, 9, 9]


async def test_an_agent_with_no_tools_needs_only_a_model_that_takes_a_prompt(testbed):
    worker, model = toolbus.Worker("shop"), talker("plain", parameters=[])
    worker.add_model(model)

    @worker.flow(effect="read", tools=["text-generation"])
    async def greet(flow: toolbus.Flow) -> str:
        """Say hello."""
        return await flow.agent("Hello")

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["greet"])
    assert ((await session.call("greet")).unwrap(), model.run.requests[0].input) == ("ok", {"prompt": "Hello"})


async def test_a_reply_that_ends_with_an_error_is_asked_for_again_and_its_text_starts_over(run):
    heard, updates = anyio.Event(), []

    async def model(request):
        if heard.is_set():
            return ModelReply(text="I have paid.")
        request.stream("I have not")
        await heard.wait()
        return ModelReply(text="I have not", finish_reason="error")

    def listen(update):
        updates.append(update.data)
        heard.set()

    flaky = toolbus.Model(model, provider="acme", model="m", capabilities=[TEXT], parameters=EVERYTHING)
    result = await run(lambda flow: flow.agent("Refund me.", on_progress=listen), flaky)
    assert (result.unwrap(), updates) == ("I have paid.", [{"text": "I have not"}, {"text": "", "restart": True}])


async def test_a_flow_runs_no_call_that_a_model_outside_the_bus_left_unfinished(run):
    calls = [ToolCallPart("refund", {"cents": cents}, str(cents)) for cents in (5, 12)]
    script = iter([ModelResponse(calls, finish_reason="length"), ModelResponse([TextPart("Done.")])])

    async def model(messages, info):
        return next(script)

    async def agent(flow):
        return (await Agent(FunctionModel(model)).run("Refund me.", toolsets=[FlowToolset(flow)])).output

    assert ((await run(agent, talker("unused"))).unwrap(), run.refunds) == ("Done.", [5])


async def test_an_answer_that_was_cut_off_is_no_success(run):
    result = await run(ours, talker("m", ModelReply(text="I have refun", finish_reason="length")))
    assert result.error.code == "agent-cut-off"


@pytest.mark.parametrize("cents", [5, 6])
async def test_an_agent_whose_instructions_change_in_mid_run_does_not_refund_again(orders, cents, caplog):
    def version(instructions):
        async def order(flow: toolbus.Flow) -> str:
            answer = await flow.agent("Refund me.", instructions=instructions)
            await flow.wait("go")
            return answer

        return order

    refund = [[calling(("do", f'{{"name": "refund {each}"}}')), ModelReply(text="Done.")] for each in (5, cents)]
    models = toolbus.Worker("models")
    models.add_model(talker("m", *refund[0], *refund[1]))
    bus = await orders.start(version("Be kind."), tools=["text-generation", "do"])
    await orders.testbed.add_worker(models)
    call = await orders.order()
    await orders.deploy(version("Be brief."), tools=["text-generation", "do"])
    await bus.signal(call.call_id, "go")
    result = await bus.wait(call.call_id)
    assert (result.state, orders.done) == ("succeeded" if cents == 5 else "paused", ["refund 5"])
    assert ("did not ask again for 2 of its recorded reads" in caplog.text) == result.ok
