"""Calls that run in a browser. Python clients play the tabs, each on another copy of the bridge."""

import anyio
import msgspec
import pytest

from tests.bridge.rig import MANIFEST, NUMBER, PLANTED, claim, eventually, named, try_claim
from toolbus import ToolCall
from toolbus.bridge import BridgeError, Catalog, Declined, Left, Manifest, Returned, Threw, Turn


async def offer(copy, page, address, manifest=MANIFEST):
    turn = await Turn.open(copy.bridge.chat(page.chat, principal="ada"), "t", msgspec.convert(manifest, Manifest))
    return await turn.submit(ToolCall(named(address), {"n": 7}), step=0)


async def test_of_many_tabs_one_gets_the_call_and_only_it_may_answer(rig, page, open_page):
    call = await offer(rig.copies[0], page, "note.append")
    tabs, jobs = [open_page(page.chat, number % 2) for number in range(8)], {}

    async def race(number):
        if job := await try_claim(tabs[number], call, f"tab-{number}"):
            jobs[number] = job

    await page.until(call, "running")
    async with anyio.create_task_group() as tasks:
        for number in range(8):
            tasks.start_soon(race, number)
    ((winner, job),) = jobs.items()
    assert (job.input, job.attempt) == ({"n": 7}, 1)
    with pytest.raises(BridgeError, match="claim-lost"):
        await page.answer(call.id, "another", Returned(output={}))
    done = await tabs[winner - 1].answer(call.id, f"tab-{winner}", Returned(output={"saved": True}))
    assert (done.state, done.output, done.for_model) == ("succeeded", {"saved": True}, {"status": "applied"})


async def test_an_answer_may_be_repeated_but_not_changed(rig, page, open_page):
    call = await offer(rig.copies[0], page, "note.append")
    await claim(page, call)
    first = await page.answer(call.id, "mine", Returned(output={"a": 1, "b": 2}))
    other = open_page(page.chat, 1)
    assert await other.answer(call.id, "mine", Returned(output={"b": 2, "a": 1})) == first
    for changed in (Returned(output={"a": 2}), Declined(code="no", message="No."), Threw()):
        with pytest.raises(BridgeError, match="adapter-failed"):
            await other.answer(call.id, "mine", changed)
    assert await page.get(call.id) == first


async def test_a_silent_tab_loses_a_read_to_another_and_leaves_a_write_unknown_until_it_answers(rig, page, open_page):
    read, write = [await offer(rig.copies[0], page, f"note.{tool}") for tool in ("display", "append")]
    for call in (read, write):
        await claim(page, call, "silent")
    other = open_page(page.chat, 1)
    assert (await claim(other, read)).attempt == 2
    assert await page.heartbeat({read.id: "silent"}) == [read.id]
    assert (await other.answer(read.id, "mine", Returned(output=7))).output == 7
    lost = await page.until(write, "unknown")
    assert "must not be repeated" in lost.for_model["error"]["message"]
    assert await try_claim(other, write, "mine") is None
    settled = await other.answer(write.id, "silent", Returned(output={"late": True}))
    assert (settled.state, settled.output) == ("succeeded", {"late": True})


async def test_heartbeats_keep_a_call_past_the_lease_and_an_answer_past_the_deadline_settles_it(rig, page, open_page):
    call = await offer(rig.copies[0], page, "note.brief")
    await claim(page, call)
    other, until = open_page(page.chat, 1), anyio.current_time() + 2.5
    while anyio.current_time() < until:
        stop = await other.heartbeat({call.id: "mine"})
    assert (stop, (await page.get(call.id)).state) == ([call.id], "unknown")
    assert (await page.answer(call.id, "mine", Returned(output=1))).state == "succeeded"


async def test_a_cancel_reaches_the_tab_and_a_tab_that_leaves_says_so(rig, page):
    call = await offer(rig.copies[0], page, "note.append")
    await claim(page, call)
    await page.cancel(call.id)
    assert await eventually(lambda: page.heartbeat({call.id: "mine"})) == [call.id]
    await page.answer(call.id, "mine", Left())
    assert (await page.until(call, "unknown")).error.code == "outcome-unknown"


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (Declined(code="full", message="The note is full."), "full"),
        (Threw(detail=PLANTED), "tool-failed"),
        (Returned(output=PLANTED), "invalid-output"),
    ],
)
async def test_a_failure_in_the_tab_is_typed_and_its_cause_stays_on_the_server(rig, page, ending, code):
    call = await offer(rig.copies[0], page, "note.append")
    await claim(page, call)
    done = await page.answer(call.id, "mine", ending)
    assert done.error.code == code and PLANTED not in repr(done)
    if code == "tool-failed":
        assert (str(rig.incidents[-1].cause), rig.incidents[-1].call_id) == (PLANTED, call.id)
        assert PLANTED in repr(await rig.bus.history(call.id))


async def test_a_tab_cannot_claim_another_chats_call_or_answer_for_a_worker(rig, page, open_page):
    call = await offer(rig.copies[0], page, "note.display")
    await page.until(call, "running")
    with pytest.raises(BridgeError, match="call-not-found"):
        await open_page().claim(call.id, "mine")
    await page.cancel(call.id)
    on_a_worker = await page.run("chart.show", {"n": 1})
    with pytest.raises(BridgeError, match="not-offered"):
        await page.answer(on_a_worker.id, "mine", Returned(output={}))


def lone_catalog(component):
    catalog = Catalog()
    catalog.add(component, "save", description="Save.", effect="write", input_schema=NUMBER, timeout=2)
    return catalog, {"version": "1", "components": [{"id": component, "tools": ["save"]}]}


async def test_a_write_that_no_tab_claims_times_out_as_not_run(rig, open_page):
    catalog, manifest = lone_catalog("unwatched")
    copy = await rig.add_copy(catalog, name="unwatched", start_within=1)
    page = open_page(copy=copy)
    done = await page.until(await offer(copy, page, "unwatched.save", manifest), "failed", "unknown")
    assert (done.error.code, done.error.ran, done.error.retryable) == ("timeout", "no", True)


async def test_an_unclaimed_write_survives_a_restart_of_the_bridge(rig, open_page):
    catalog, manifest = lone_catalog("restarted")
    copy = await rig.add_copy(catalog, name="restarted")
    page = open_page(copy=copy)
    call = await offer(copy, page, "restarted.save", manifest)
    await page.until(call, "running")
    await copy.stack.aclose()
    page = open_page(page.chat, await rig.add_copy(catalog, name="restarted"))
    assert (await claim(page, call)).attempt == 1
    assert (await page.answer(call.id, "mine", Returned())).state == "succeeded"
