import anyio
import pytest
from openai import AsyncOpenAI
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied, WrapperToolset
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.openai import OpenAIProvider

import toolbus
from tests.toolbus.adapters.scripted import call, scripted
from toolbus.adapters.pydantic_ai import ToolbusToolset


def agent_that_calls(*responses, **options):
    script = iter(responses)

    async def model(messages, info):
        return ModelResponse(next(script, [TextPart("done")]))

    return Agent(FunctionModel(model), output_type=[str, DeferredToolRequests], **options)


def refund(cents, id="call_0"):
    return ToolCallPart("refund", {"order_id": "A", "cents": cents}, id)


def delete(order="A"):
    return ToolCallPart("delete_order", {"order_id": order}, "d")


def returns(run):
    return [part for message in run.all_messages() for part in message.parts if isinstance(part, ToolReturnPart)]


def saved(messages):
    return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))


async def park(session):
    run = await agent_that_calls([delete()]).run("go", toolsets=[ToolbusToolset(session, turn="t")])
    assert [call.tool_name for call in run.output.approvals] == ["delete_order"]
    return run


async def answer(session, history, approval):
    return await agent_that_calls().run(
        message_history=saved(history),
        deferred_tool_results=DeferredToolResults(approvals={"d": approval}),
        toolsets=[ToolbusToolset(session, turn="t")],
    )


async def test_the_model_sees_and_calls_only_the_scope(shop):
    model, session = TestModel(), shop.session("get_order")
    run = await Agent(model).run("go", toolsets=[ToolbusToolset(session, turn="t")])
    [tool] = model.last_model_request_parameters.function_tools
    assert (tool.name, tool.annotations.read_only) == ("get_order", True)
    assert "shipped" in run.output
    [call] = await shop.bus.calls(session=session.id)
    assert (await shop.bus.history(call.call_id)).records[0].provenance.model == "test"


async def test_parallel_writes_keep_their_order_and_a_saved_response_replays(shop):
    session = shop.session("refund")
    agent = agent_that_calls([refund(cents, f"c{cents}") for cents in range(1, 11)])
    run = await agent.run("go", toolsets=[ToolbusToolset(session, turn="t")])
    history = saved(run.all_messages()[:2])
    history[1].metadata = None
    again = await agent.run(message_history=history, toolsets=[ToolbusToolset(session, turn="t")])
    assert [part.content for part in returns(again)] == [f"refunded {cents}" for cents in range(1, 11)]
    assert shop.did(session) == [f"refund A {cents}" for cents in range(1, 11)]


async def test_a_reused_id_runs_again_even_while_the_history_is_shortened(shop):
    session = shop.session("refund")
    window = ProcessHistory(lambda messages: messages[:1] + messages[1:][-2:])
    agent = agent_that_calls(*([refund(1)] for _ in range(4)), capabilities=[window])
    await agent.run("go", toolsets=[ToolbusToolset(session, turn="t")])
    assert len(shop.did(session)) == 4


async def test_failures_reach_the_model_as_results_or_are_raised(shop):
    session = shop.session("refund")
    twice = ToolCallPart("refund", '{"order_id": "A", "cents": 1, "cents": 1000}', "b")
    run = await agent_that_calls([refund(0), twice]).run("go", toolsets=[ToolbusToolset(session, turn="t")])
    unknown, invalid = returns(run)
    assert unknown.outcome == "failed" and "Do not try again" in unknown.content
    assert "appears twice" in invalid.content and not shop.did(session)
    with pytest.raises(toolbus.CallFailed):
        await agent_that_calls([refund(-1)]).run("go", toolsets=[ToolbusToolset(session, turn="u", errors="raise")])


@pytest.mark.parametrize("ends", ["length", "content_filter", "error"])
async def test_an_object_that_was_made_of_half_an_input_does_not_run(shop, ends):
    script = iter([ModelResponse([refund(1, "a"), refund(12, "b")], finish_reason=ends)])

    async def model(messages, info):
        return next(script, ModelResponse([TextPart("done")]))

    session = shop.session("refund")
    run = await Agent(FunctionModel(model)).run("go", toolsets=[ToolbusToolset(session, turn="t")])
    assert "invalid-input" in returns(run)[1].content and shop.did(session) == ["refund A 1"]


@pytest.mark.parametrize("ends", ["tool_calls", "length", "error", None])
async def test_a_call_without_arguments_runs_only_if_its_stream_ended_by_itself(shop, ends):
    session = shop.session("slow_write")
    shop.gate(session.id).set()
    async with scripted([call("slow_write", "")], ends=ends) as url, AsyncOpenAI(base_url=url, api_key="x") as client:
        agent = Agent(OpenAIChatModel("stand-in", provider=OpenAIProvider(openai_client=client)))
        async with agent.run_stream("go", toolsets=[ToolbusToolset(session, turn="t")]) as run:
            assert ("invalid-input" in await run.get_output()) == (ends != "tool_calls")
    assert shop.did(session) == (["slow_write"] if ends == "tool_calls" else [])


async def test_a_deferred_approval_runs_the_parked_call_once(shop):
    session = shop.session("delete_order")
    history = (await park(session)).all_messages()
    assert not shop.did(session)
    for _ in range(2):
        assert returns(await answer(session, history, True))[0].content == "deleted"
    assert shop.did(session) == ["delete A"]


async def test_a_denial_reaches_the_bus(shop):
    session = shop.session("delete_order")
    run = await answer(session, (await park(session)).all_messages(), False)
    assert [part.outcome for part in returns(run)] == ["denied"]
    assert await shop.states(session) == ["denied"]


@pytest.mark.parametrize(
    "wrapped",
    [lambda tools: tools.prefixed("shop"), lambda tools: tools.renamed({"shop_delete_order": "delete_order"})],
    ids=["prefixed", "renamed"],
)
async def test_a_denial_reaches_the_right_session_under_another_name(shop, wrapped):
    session, other = shop.session("delete_order"), shop.session("delete_order")

    def toolsets():
        return [wrapped(ToolbusToolset(session, turn="t")), ToolbusToolset(other, turn="t")]

    call = ToolCallPart("shop_delete_order", {"order_id": "A"}, "d")
    run = await agent_that_calls([call]).run("go", toolsets=toolsets())
    await agent_that_calls().run(
        message_history=saved(run.all_messages()),
        deferred_tool_results=DeferredToolResults(approvals={"d": False}),
        toolsets=toolsets(),
    )
    assert (await shop.states(session), await shop.states(other)) == (["denied"], [])


async def test_a_denial_that_comes_too_late_does_not_hide_the_effect(shop):
    session = shop.session("delete_order")
    parked = await park(session)
    await shop.bus.approve(parked.output.metadata["d"]["call_id"], by="ops")
    run = await answer(session, parked.all_messages(), False)
    assert [(part.outcome, part.content) for part in returns(run)] == [("success", "deleted")]


async def test_an_approval_can_change_the_arguments_and_a_denial_can_say_why(shop):
    session = shop.session("delete_order")
    history = (await park(session)).all_messages()
    with pytest.raises(toolbus.RequestRejected, match="order_id"):
        await answer(session, history, ToolApproved(override_args={"order_id": 7}))
    for _ in range(2):
        [told] = returns(await answer(session, history, ToolApproved(override_args={"order_id": "B"})))
        assert (told.content["output"], told.content["edited_input"]) == ("deleted", {"order_id": "B"})
    assert shop.did(session) == ["delete B"]
    session = shop.session("delete_order")
    parked = await park(session)
    await answer(session, parked.all_messages(), ToolDenied("Archive it instead."))
    assert (await session.wait(parked.output.metadata["d"]["call_id"])).error.message == "Archive it instead."


async def test_arguments_that_a_wrapper_changed_before_the_call_was_parked_are_no_edit(shop):
    class Shouting(WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            return await super().call_tool(name, {"order_id": tool_args["order_id"].upper()}, ctx, tool)

    session = shop.session("delete_order")
    toolsets = [Shouting(ToolbusToolset(session, turn="t"))]
    run = await agent_that_calls([ToolCallPart("delete_order", {"order_id": "a"}, "d")]).run("go", toolsets=toolsets)
    approvals = DeferredToolResults(approvals={"d": True})
    run = await agent_that_calls().run(
        message_history=saved(run.all_messages()), deferred_tool_results=approvals, toolsets=toolsets
    )
    assert (returns(run)[0].content, shop.did(session)) == ("deleted", ["delete A"])


async def test_an_approval_runs_no_call_that_was_never_parked(shop):
    session = shop.session("delete_order")
    history = (await park(session)).all_messages()
    other = shop.session("delete_order")
    assert "cancelled" in returns(await answer(other, history, True))[0].content
    assert not shop.did(session) and not shop.did(other)


async def test_cancelling_the_run_cancels_its_calls(shop):
    session = shop.session("slow_read")
    agent = agent_that_calls([ToolCallPart("slow_read", {}, "s")])
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: agent.run("go", toolsets=[ToolbusToolset(session, turn="t")]))
        await shop.until_did(session, "slow_read")
        group.cancel_scope.cancel()
    await shop.until_states(session, "cancelled")


async def test_a_toolset_that_waits_for_operators_still_defers_to_its_user(shop):
    agent = agent_that_calls([ToolCallPart("delete_order", {"order_id": "A"}, "d")])
    tools = ToolbusToolset(shop.session("delete_order"), turn="t", wait_for_approval=True)
    with anyio.fail_after(30):
        run = await agent.run("go", toolsets=[tools])
    assert [call.tool_call_id for call in run.output.approvals] == ["d"]
