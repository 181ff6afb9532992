"""A turn runs on the bus: without a tab, past its copy of the bridge, and no longer than its principal's data."""

import json
import os
from collections import defaultdict
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from msgspec.structs import replace

from tests.bridge.rig import eventually, named, worker_tools
from toolbus import Bus, ToolCall, connect
from toolbus.adapters.vercel import Asked, Question, Response, Words

MANIFEST = {"version": "1", "components": [{"id": "form", "tools": ["pay", "pay-large"]}]}
PAY = Asked(ToolCall(named("form.pay-large"), {"cents": 1}))


class Model:
    """Each question names a list of responses. A response is a list of words, calls, and events to wait for."""

    def __init__(self):
        self.scripts, self.prompts = {}, defaultdict(list)

    async def respond(self, prompt, say):
        name = next(item.text for item in reversed(prompt.history) if isinstance(item, Question))
        self.prompts[name].append(prompt)
        script = self.scripts[name].pop(0)
        for item in script:
            if isinstance(item, Exception):
                raise item
            if not isinstance(item, Asked):
                await (say(item) if isinstance(item, str) else item.wait())
        text = "".join(item for item in script if isinstance(item, str))
        return Response([*([Words(text)] if text else []), *(item for item in script if isinstance(item, Asked))])

    def turn(self, *responses):
        self.scripts[name := os.urandom(4).hex()] = list(responses)
        question = {"id": name, "role": "user", "parts": [{"type": "text", "text": name}]}
        return {"messages": [question], "manifest": MANIFEST}


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
async def copies(rig, model):
    return [await rig.add_copy(worker_tools(), name="turns", model=model) for _ in range(2)]


@pytest.fixture
def page(open_page, copies):
    return open_page(copy=copies[0], principal=os.urandom(4).hex())


@asynccontextmanager
async def stream(page, path, body=None):
    async def chunks():
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                yield json.loads(line[6:])

    method, url = "POST" if body else "GET", f"{page.url}/v1/{path}"
    async with (
        httpx.AsyncClient(timeout=60, trust_env=False) as http,
        http.stream(method, url, json=body, headers=page.headers) as response,
    ):
        if not response.is_success:
            await response.aread()
        response.chunks = chunks()
        yield response


async def read(page, path, body=None):
    async with stream(page, path, body) as response:
        return [chunk async for chunk in response.chunks] if response.is_success else response.json()


async def until_words(response):
    received = []
    async for chunk in response.chunks:
        received.append(chunk)
        if chunk["type"] == "text-delta":
            return received


def said(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


async def reaches(page, state):
    return (await eventually(page.turns, lambda turns: turns and turns[-1].state == state))[-1]


async def test_a_turn_that_nobody_listens_to_ends_and_another_copy_replays_it(rig, model, page, copies, open_page):
    other = open_page(page.chat, copies[1], principal=page.principal)
    async with stream(other, "chat/any/stream") as nothing_yet:
        assert nothing_yet.status_code == 204
    async with stream(page, "chat", model.turn(["One ", gate := anyio.Event(), "moment.", PAY], [" Paid."])) as first:
        await until_words(first)
    async with stream(other, "chat/any/stream") as resumed:
        assert (said(await until_words(resumed)), rig.paid[page.chat]) == ("One ", [])
    gate.set()
    await reaches(other, "finished")
    assert (said(await read(other, "chat/any/stream")), rig.paid[page.chat]) == ("One moment. Paid.", [1])


async def test_a_page_that_posts_half_a_sentence_again_gets_only_the_other_half(model, page):
    turn = model.turn(["One two three."])
    await read(page, "chat", turn)
    parts = [{"type": "step-start"}]
    for piece, rest in [("One ", "two three."), ("two ", "three.")]:
        placed = {"providerMetadata": {"toolbus": {"part": "0-4"}}} if len(parts) > 1 else {}
        parts.append({"type": "text", "text": piece, "state": "streaming", **placed})
        reply = {"id": "r", "role": "assistant", "parts": parts}
        assert said(await read(page, "chat", turn | {"messages": [*turn["messages"], reply]})) == rest


@pytest.mark.parametrize(("again", "rest", "withdrawn"), [("I will pay.", "pay.", 0), ("Paying.", "Paying.", 1)])
async def test_another_copy_takes_over_in_mid_sentence(rig, model, open_page, again, rest, withdrawn):
    options = {"name": f"mortal-{withdrawn}", "model": model, "tab_lease": 0.1}
    page = open_page(copy=(dying := await rig.add_copy(worker_tools(), **options)))
    async with stream(page, "chat", model.turn(["I will ", anyio.Event(), PAY], [again, PAY], [])) as first:
        received = await until_words(first)
        await dying.stack.aclose()
        assert "interrupted" in [chunk async for chunk in first.chunks][-1]["errorText"]
    page = open_page(page.chat, await rig.add_copy(worker_tools(), **options))
    chunks = await read(page, "chat/rest", {"run": first.headers["x-toolbus-run"], "chunks": received})
    assert (said(chunks), repr(chunks).count("withdrawn"), rig.paid[page.chat]) == (rest, withdrawn, [1])
    assert [part.get("text") for part in (await reaches(page, "finished")).reply["parts"]] == [None, again, None]


async def test_a_failed_turn_that_is_posted_again_keeps_its_calls(rig, model, page):
    turn = model.turn([PAY], [RuntimeError()], ["Paid."])
    assert "model-failed" in (await read(page, "chat", turn))[-1]["errorText"]
    assert (await reaches(page, "failed")).error.code == "model-failed"
    assert (said(await read(page, "chat", turn)), rig.paid[page.chat]) == ("Paid.", [1])


async def test_an_answer_from_the_console_lets_a_turn_go_on_with_no_tab_open(rig, model, page):
    turn = model.turn([Asked(ToolCall(named("form.pay"), {"cents": 5}))], ["Sorry."])
    await read(page, "chat", turn)
    (call,) = (await reaches(page, "awaiting-approval")).calls
    await rig.bus.deny(call.id, by="ops", message="Offer a voucher.")
    await reaches(page, "finished")
    (told,) = model.prompts[turn["messages"][0]["id"]][-1].history[-1]
    assert told.result["error"]["message"] == "Offer a voucher."


async def test_an_operators_cancel_of_a_turn_cancels_its_parked_call(rig, model, page):
    await read(page, "chat", model.turn([Asked(ToolCall(named("form.pay"), {"cents": 5}))]))
    await rig.bus.cancel((await reaches(page, "awaiting-approval")).run)
    assert [call.state for call in (await reaches(page, "stopped")).calls] == ["cancelled"]


async def test_a_stop_between_two_calls_of_a_step_shows_the_first_and_never_runs_the_second(rig, model, page):
    second = Asked(ToolCall(named("form.pay-large"), {"cents": 2}))
    rig.held[page.chat, 2] = gate = anyio.Event()
    async with stream(page, "chat", model.turn([PAY, second])) as posted, anyio.create_task_group() as tasks:
        await eventually(lambda: rig.bus.calls(session=page.chat, tool="pay", state="succeeded"))
        tasks.start_soon(page.stop, posted.headers["x-toolbus-turn"])
        await eventually(lambda: rig.bus.calls(session=page.chat, tool="turns_chat_calls"), lambda all: len(all) == 2)
        gate.set()
    assert [call.state for call in (await reaches(page, "stopped")).calls] == ["succeeded", "cancelled"]
    assert rig.paid[page.chat] == [1]


@pytest.mark.parametrize("mounted", [MANIFEST, None])
async def test_a_regenerated_turn_keeps_the_calls_amid_which_it_was_cancelled_by_force(rig, model, page, mounted):
    second, third = (Asked(ToolCall(named("form.pay-large"), {"cents": cents})) for cents in (2, 3))
    turn = model.turn([PAY, second, third], ["Paid."])
    rig.held[page.chat, 2] = gate = anyio.Event()
    async with stream(page, "chat", turn) as posted:
        await eventually(lambda: rig.bus.calls(session=page.chat, tool="pay", state="succeeded"))
        await rig.bus.cancel(posted.headers["x-toolbus-run"], force=True)
        await eventually(lambda: rig.bus.calls(session=page.chat, tool="turns_chat_calls", state="cancelled"))
        gate.set()
    await read(page, "chat", turn | {"trigger": "regenerate-message", "manifest": mounted})
    calls = (await reaches(page, "finished")).calls
    assert [call.state for call in calls][::2] == ["succeeded", "cancelled"]
    told = model.prompts[turn["messages"][0]["id"]][-1].history[-1]
    assert [each.result for each in told] == [call.for_model for call in calls]


async def test_an_erased_principals_chat_is_shown_nowhere_and_does_not_run_again(rig, model, page):
    turn = model.turn(["Private.", PAY], [])
    turn["messages"].insert(0, {"id": "long", "role": "user", "parts": [{"type": "text", "text": "Private." * 9000}]})
    await read(page, "chat", turn)
    (before,) = await page.turns()
    artifacts = rig.bus.session(page.chat, principal=page.principal, tools=[]).artifacts
    assert len(await artifacts.list()) == 1
    await rig.bus.erase(principal=page.principal, by="ops")
    assert (await page.turns(), await read(page, "chat/any/stream")) == ([], [])
    assert (await read(page, "chat/rest", {"run": before.run}))["code"] == "call-not-found"
    assert (await read(page, "chat", turn))["code"] == "call-not-found"
    assert (await artifacts.list(), rig.paid[page.chat]) == ([], [1])


async def test_a_stream_ends_when_its_turn_is_erased_in_mid_sentence(rig, model, page):
    async with stream(page, "chat", model.turn(["Private ", anyio.Event()])) as posted:
        await until_words(posted)
        await rig.bus.erase(principal=page.principal, by="ops")
        with anyio.fail_after(20):
            rest = [chunk async for chunk in posted.chunks]
    assert rest[-1]["type"] in ("finish", "error")


async def test_a_longer_turn_asks_for_no_more_lists_of_its_children(rig, model, page, monkeypatch):
    lists, calls = [], Bus.calls
    monkeypatch.setattr(Bus, "calls", lambda bus, **by: lists.append(by.get("parent")) or calls(bus, **by))
    assert said(await read(page, "chat", model.turn(*[[PAY]] * 5, ["Paid."]))) == "Paid."
    # One at the start, and one if the stream reads the turn's end before it hears of it.
    assert len([parent for parent in lists if parent]) <= 2


def with_file(turn, data):
    turn["messages"][0]["parts"][1:] = [{"type": "file", "url": f"data:image/png;base64,{data}"}]
    return turn


async def test_a_question_whose_file_was_replaced_is_a_new_turn(rig, model, page):
    turn = model.turn([PAY], ["First."], ["Second."])
    answers = [said(await read(page, "chat", with_file(turn, data))) for data in ("AAAA", "BBBB", "BBBB", "AAAA")]
    assert answers == ["First.", "Second.", "Second.", "First."]
    # A host that stores the chat may move its files elsewhere.
    turn["messages"][0]["parts"][1]["url"] = f"{page.url}/invoice.png"
    assert (said(await read(page, "chat", turn)), rig.paid[page.chat]) == ("First.", [1])


async def test_a_file_is_not_stored_again_with_each_later_turn_also_if_that_is_refused(rig, model, page):
    artifacts = rig.bus.session(page.chat, principal=page.principal, tools=[]).artifacts
    first = with_file(model.turn(["Nice."]), "A" * 100_000)
    await read(page, "chat", first)
    stored = await artifacts.list()
    later = model.turn(["Still nice."])
    await read(page, "chat", later | {"messages": first["messages"] + later["messages"]})
    assert model.prompts[later["messages"][0]["id"]][0].history[0].files == [first["messages"][0]["parts"][1]["url"]]
    assert await artifacts.list() == stored
    rig.banned.add(page.chat)
    refused = with_file(model.turn(), "B" * 100_000)
    refusal = await read(page, "chat", refused | {"messages": first["messages"] + refused["messages"]})
    assert refusal["code"] == "forbidden"
    assert set(stored) <= set(await artifacts.list())


async def test_only_its_own_chat_reads_a_turn(model, page, copies, open_page):
    await read(page, "chat", model.turn(["Private."]))
    (turn,) = await page.turns()
    for other in (open_page(page.chat, copies[0]), open_page(copy=copies[0], principal=page.principal)):
        assert await other.turns() == []
        assert (await read(other, "chat/rest", {"run": turn.run}))["code"] == "call-not-found"


async def test_another_app_cannot_have_the_bridge_run_a_turn(rig, copies):
    server = rig.testbed.server
    async with connect(server.url, replace(server.credentials("core"), app="other")) as bus:
        session = bus.session("borrowed", principal="ada", tools=["turns_chat_turn"])
        result = await session.call("turns_chat_turn", {"request": {"turn": "t", "question": "{}", "history": "[]"}})
    assert result.error.code == "forbidden"


async def test_a_policy_that_does_not_allow_the_chats_tools_is_named_as_the_cause(rig, model, page):
    rig.banned.add(page.chat)
    assert (await read(page, "chat", model.turn()))["code"] == "forbidden"
    assert "must allow turns_chat_turn, turns_chat_step, turns_chat_mark, turns_chat_calls" in str(
        rig.incidents[-1].cause
    )
