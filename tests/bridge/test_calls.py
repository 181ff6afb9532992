from contextlib import aclosing

import anyio
import pytest

from tests.bridge.rig import MANIFEST, NUMBER, PLANTED, SECRET, named
from toolbus import ToolCall
from toolbus.bridge import Address, Bridge, BridgeError, Catalog, Manifest, ManifestComponent, Turn
from toolbus_bridge.stand_ins import StandIn

APPLIED = {"status": "applied"}


async def updates_until(page, done, after=None):
    seen = []
    with anyio.fail_after(30):
        async with aclosing(page.events(after)) as events:
            async for update in events:
                seen.append(update)
                if done(update.call):
                    return seen


async def test_a_manifest_gives_its_tools_in_the_servers_words_with_the_default_tools_beside_them(page):
    tools = await page.tools({"version": "1", "components": [{"id": "chart", "tools": ["show", "narrow"]}]})
    assert [(tool.name, tool.description, tool.address) for tool in tools] == [
        (named("chart.show"), "Some points.", Address(component="chart", tool="show")),
        (named("chart.narrow"), "Few points.", Address(component="chart", tool="narrow")),
        ("payments", "What this chat has paid.", None),
        ("today", "Today's date.", None),
    ]


async def test_the_component_gets_the_output_and_the_model_an_acknowledgement_or_a_projection(page):
    shown, counted = await page.run("chart.show", {"n": 9000}), await page.run("chart.count", {"n": 2}, step=1)
    assert (len(shown.output["points"]), shown.for_model) == (9000, APPLIED)
    assert (counted.output, counted.for_model) == ({"points": ["point-0", "point-1"]}, {"count": 2})


async def test_a_default_tool_answers_the_model_and_is_routed_to_no_component(page):
    call = await page.run("today")
    assert (call.for_model, call.address, call.output) == ("2030-01-02", None, None)


@pytest.mark.parametrize("name", ["series", "note_display", named("twin.show"), "no such tool"])
async def test_a_tool_is_reached_only_by_the_name_that_the_manifest_gave_it(rig, page, name):
    manifest = {
        "version": "1",
        "components": [{"id": "chart", "tools": ["show"]}, {"id": "note", "tools": ["display"]}],
    }
    call = await page.call(name, {"n": 1}, turn="t", step=0, manifest=manifest)
    assert (call.error.code, call.address, rig.runs[page.chat]) == ("out-of-scope", None, 0)


async def test_the_catalogs_schema_holds_where_it_is_narrower_than_the_workers(rig, page):
    refused = await page.run("chart.narrow", {"n": 100})
    assert (refused.error.code, rig.runs[page.chat]) == ("invalid-input", 0)
    assert "99" in refused.error.message and refused.address == Address(component="chart", tool="narrow")
    assert await rig.copies[1].bridge.chat(page.chat, principal="ada").current() == [refused]
    assert (await page.run("chart.narrow", '{"n": 99}')).state == "succeeded"
    assert (await page.run("chart.narrow", {"n": 100})).error.code == "adapter-failed"


async def test_a_replay_is_not_judged_by_a_schema_that_the_catalog_got_later(rig, page):
    first = await page.run("chart.show", {"n": 100})
    catalog = Catalog()
    catalog.add("chart", "show", server_tool="series", input_schema=NUMBER)
    bridge = Bridge(catalog, secret=SECRET)
    async with rig.serve(bridge):
        manifest = Manifest(version="1", components=[ManifestComponent(id="chart", tools=["show"])])
        turn = await Turn.open(bridge.chat(page.chat, principal="ada"), "t1", manifest)
        again = await turn.call(ToolCall(named("chart.show"), {"n": 100}, "call_1"), step=0)
    assert (again.id, again.output, again.replayed) == (first.id, first.output, True)


async def test_the_id_of_a_call_met_through_a_business_id_only_reads_and_only_in_its_chat(page, open_page):
    bill = {"bill": f"quick-{page.chat}"}
    other = open_page()
    first, met = await page.run("form.pay-once", bill), await other.run("form.pay-once", bill)
    assert (met.replayed, met.address, (await other.get(met.id)).output) == (True, first.address, first.output)
    moved = StandIn(first.id, met.order, named("form.pay")).id(lambda _: met.id.partition(".")[2])
    for act, id in [(page.get, met.id), (other.get, first.id), (other.get, moved), (other.cancel, met.id)]:
        with pytest.raises(BridgeError, match="call-not-found"):
            await act(id)


async def test_stopping_a_turn_cancels_its_calls_and_no_others(page, open_page):
    done = await page.run("chart.show", {"n": 1})
    parked = await page.run("form.pay", {"cents": 1}, step=1)
    later = await page.run("form.pay", {"cents": 1}, turn="t10")
    assert await open_page().stop("t1") == []
    assert [(call.id, call.state) for call in await open_page(page.chat, 1).stop("t1")] == [(parked.id, "cancelled")]
    assert [(await page.get(call.id)).state for call in (done, later)] == ["succeeded", "awaiting-approval"]
    await page.deny(later.id)
    assert (await page.cancel(later.id)).state == "denied"


async def test_policy_sees_the_address_its_approval_rule_and_the_tokens_claims(rig, page):
    await page.run("form.pay", {"cents": 1})
    await page.run("form.pay-large", {"cents": 1}, step=1)
    await page.run("form.pay-large", {"cents": 101}, step=2)
    asked = rig.questions[page.chat]
    assert [(each.component.tool, each.component.approval, each.needs_approval) for each in asked] == [
        ("pay", "always", True),
        ("pay-large", "conditional", False),
        ("pay-large", "conditional", True),
    ]
    assert (asked[0].component.id, asked[0].principal, asked[0].claims) == ("form", "ada", {"plan": "pro"})
    rig.banned.add(page.chat)
    assert (await page.run("note.display", {"n": 1})).error.code == "policy-denied"


async def test_a_replay_on_another_copy_gives_the_first_result_whatever_the_order_of_keys(rig, page, open_page):
    first = await page.run("chart.show", '{"n": 1, "gated": false}')
    again = await open_page(page.chat, 1).run("chart.show", '{"gated": false, "n": 1.0}')
    assert (again.id, again.output, again.replayed, rig.runs[page.chat]) == (first.id, first.output, True, 1)


@pytest.mark.parametrize(("address", "input"), [("chart.show", {"n": 2}), ("twin.show", {"n": 1})])
async def test_a_changed_replay_is_adapter_failed_and_the_first_outcome_stands(rig, page, address, input):
    first, changed = await page.run("chart.show", {"n": 1}), await page.run(address, input)
    assert (changed.error.code, changed.address) == ("adapter-failed", None)
    assert changed.for_model["error"]["code"] == "adapter-failed"
    assert await rig.copies[0].bridge.chat(page.chat, principal="ada").current() == [first]
    assert rig.runs[page.chat] == 1


async def test_the_same_id_in_another_turn_step_or_chat_is_another_call(page, open_page):
    calls = [
        await page.run("chart.show", {"n": 1}),
        await page.run("chart.show", {"n": 2}, turn="t2"),
        await page.run("chart.show", {"n": 3}, step=1),
        await open_page().run("chart.show", {"n": 4}),
    ]
    assert [len(call.output["points"]) for call in calls] == [1, 2, 3, 4]


async def test_a_token_reaches_no_call_of_another_chat_or_principal_nor_the_backends_own(rig, page, open_page):
    parked = await page.run("form.pay", {"cents": 5})
    private = await rig.bus.session(page.chat, principal="ada", tools=["pay"]).call(
        "pay", {"cents": 6}, needs_approval=True
    )
    tries = [(open_page(), parked.id), (open_page(page.chat, principal="eve"), parked.id), (page, private.call_id)]
    for client, call_id in tries:
        for act in (client.get, client.approve, client.deny, client.cancel):
            with pytest.raises(BridgeError, match="call-not-found"):
                await act(call_id)
    last = await page.run("chart.show", {"n": 1})
    assert [update.call.id for update in await updates_until(page, lambda call: call == last)] == [parked.id, last.id]
    assert rig.paid[page.chat] == []


async def test_the_first_decision_stands(rig, page, open_page):
    parked = await page.run("form.pay", {"cents": 5})
    assert (parked.state, parked.approver, parked.input) == ("awaiting-approval", "principal", {"cents": 5})
    await page.approve(parked.id)
    await open_page(page.chat, 1).approve(parked.id)
    with pytest.raises(BridgeError, match=r"adapter-failed.*already approved this call"):
        await page.deny(parked.id)
    assert (await page.until(parked, "succeeded")).output == {"receipt": 5}
    assert rig.paid[page.chat] == [5]


async def test_a_page_cannot_answer_for_an_operator(rig, page):
    parked = await page.run("form.pay", {"cents": 9001})
    with pytest.raises(BridgeError, match="forbidden"):
        await page.approve(parked.id)
    await rig.bus.deny(parked.id, by="an operator's name", reason=PLANTED)
    with pytest.raises(BridgeError) as refused:
        await page.approve(parked.id)
    assert "operator" not in refused.value.message
    assert "Someone else already denied" in refused.value.message
    assert PLANTED not in repr(await page.get(parked.id))


@pytest.mark.parametrize("tool", ["mistyped", "spoiled"])
async def test_an_output_that_the_catalog_cannot_use_reaches_nobody_and_its_cause_only_the_callback(rig, page, tool):
    call = await page.run(f"chart.{tool}", {"n": 1})
    assert (call.state, call.error.code, call.output) == ("failed", "invalid-output", None)
    assert "point-0" not in repr(call) and PLANTED not in repr(call)
    incident = rig.incidents[-1]
    assert (incident.code, incident.call_id, incident.chat) == ("invalid-output", call.id, page.chat)


async def test_a_tools_exception_reaches_only_operators(rig, page):
    call = await page.run("chart.broken")
    assert call.error.code == "tool-failed" and PLANTED not in repr(call)
    assert PLANTED in repr(await rig.bus.history(call.id))


async def test_a_stream_resumes_after_its_cursor_on_another_copy(page, open_page):
    first = await page.run("chart.show", {"n": 1})
    cursor = (await updates_until(page, lambda call: call == first, "0"))[-1].cursor
    missed = [await page.run("chart.show", {"n": n}, step=n) for n in (2, 3)]
    resumed = await updates_until(open_page(page.chat, 1), lambda call: call == missed[-1], cursor)
    assert list(dict.fromkeys(update.call.id for update in resumed if update.call != first)) == [c.id for c in missed]
    later = await updates_until(page, lambda call: call == missed[-1], resumed[-2].cursor)
    assert first not in [update.call for update in later]


async def test_the_client_follows_a_chat_across_the_ends_of_its_streams(rig, page, open_page):
    catalog = Catalog()
    catalog.add("chart", "show", server_tool="series")
    watcher = open_page(page.chat, await rig.add_copy(catalog, name="brief", stream_lifetime=0.05))
    made = [await page.run("chart.show", {"n": 0})]
    with anyio.fail_after(30):
        async with aclosing(watcher.events()) as events:
            async for update in events:
                if update.call == made[-1]:
                    if len(made) == 3:
                        break
                    await anyio.sleep(0.1)
                    made.append(await page.run("chart.show", {"n": len(made)}, step=len(made)))
    assert update.cursor


async def test_a_reload_of_a_long_chat_gets_only_what_the_page_showed(page):
    twin = await page.run("twin.show", {"n": 1}, turn="first")
    parked = await page.run("form.pay", {"cents": 1})
    for step in range(80):
        chart = await page.call(named("chart.show"), {"n": step}, turn="t", step=step, manifest=MANIFEST)
    refused = await page.run("chart.show", {"n": "many"}, turn="last")
    updates = await updates_until(page, lambda call: call.id == refused.id)
    assert [update.call.id for update in updates] == [twin.id, parked.id, chart.id, refused.id]
