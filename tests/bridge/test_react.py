"""`useChat` under React's strict mode in Chromium, on a bridge that is mounted in FastAPI."""

import json
import os

import anyio
import pytest
from fastapi import FastAPI, Response
from playwright.async_api import expect

from tests.bridge.rig import WEB, eventually
from toolbus_actors.runtime.http import serve_app

APPLIED = {"status": "applied"}


@pytest.fixture(scope="module")
async def bundle():
    built = await anyio.run_process([WEB / "node_modules/.bin/esbuild", "test/page.tsx", "--bundle"], cwd=WEB)
    return built.stdout


@pytest.fixture
def chat():
    return os.urandom(6).hex()


@pytest.fixture
async def tab(rig, browser, bundle, chat):
    bridge, app, errors = rig.copies[0].bridge, FastAPI(), []
    app.mount("/agent", bridge)
    app.get("/")(lambda: Response('<body><script src="page.js"></script>', media_type="text/html"))
    app.get("/page.js")(lambda: Response(bundle, media_type="text/javascript"))
    app.post("/token")(lambda: Response(bridge.tokens.mint(principal="ada", chat=chat)))
    async with serve_app(app, grace=1) as url, await browser.new_context() as context:
        tab = await context.new_page()
        tab.on("pageerror", lambda error: errors.append(error))
        # React's warnings, and what the controller reports.
        tab.on("console", lambda line: line.type == "error" and line.args and errors.append(line.text))
        await tab.goto(url)
        yield tab
    assert not errors


async def ask(tab, *steps):
    await tab.get_by_label("Your message").fill(json.dumps(steps))
    await tab.get_by_role("button", name="Send").click()


async def told(tab, *results):
    """The scripted model's last words are the results that it has been shown."""
    await expect(tab.locator("blockquote").last).to_have_text(json.dumps(results))
    await expect(tab.locator("#chat")).to_have_attribute("data-status", "ready")


async def running(rig, chat):
    (call,) = await eventually(lambda: rig.bus.calls(session=chat, tool="series", state="running"))
    return call.call_id


async def test_a_turn_updates_components_runs_a_browser_tool_once_and_waits_for_approval(rig, tab, chat):
    await ask(tab, [["chart.show", {"n": 1}], ["note.append", {"n": 7}]], [["form.pay", {"cents": 5}]])
    await tab.get_by_role("button", name='Approve {"cents":5}').click()
    await told(tab, APPLIED, APPLIED, APPLIED)
    await expect(tab.locator("main > p")).to_have_text(['["point-0"]', '{"receipt":5}', "7"])
    await ask(tab, [["form.pay", {"cents": 6}], ["chart.narrow", {"n": 100}]])
    await tab.get_by_role("button", name="Deny").click()
    await expect(tab.locator("main > p")).to_have_text(["invalid-input", "approval-denied", "7"])
    assert rig.paid[chat] == [5]


async def test_a_reload_in_mid_call_goes_on_with_its_one_run(rig, tab, chat):
    await ask(tab, [["chart.show", {"n": 1, "gated": True}]])
    await running(rig, chat)
    async with tab.expect_response("**/v1/chat/*/stream"):
        await tab.reload()
    await expect(tab.locator("#chart")).to_have_text("loading")
    rig.gates[chat].set()
    await told(tab, APPLIED)
    await expect(tab.locator("#chart")).to_have_text('["point-0"]')
    assert rig.runs[chat] == 1


async def test_stop_cancels_the_turns_calls_and_leaving_the_chat_does_not(rig, tab, chat):
    stops = []
    tab.on("request", lambda request: request.url.endswith("/v1/stop") and stops.append(request))
    await ask(tab, [["chart.show", {"n": 1, "gated": True}], ["form.pay", {"cents": 5}]])
    await expect(tab.get_by_role("button", name="Approve")).to_be_visible()
    await tab.get_by_role("button", name="Stop").click()
    await expect(tab.locator("main > p")).to_have_text(["cancelled", "cancelled", ""])

    await ask(tab, [["chart.show", {"n": 2, "gated": True}]])
    call_id = await running(rig, chat)
    await tab.get_by_role("button", name="Leave").click()
    await expect(tab.locator("#chat")).to_have_count(0)
    await tab.evaluate("fetch('/agent/health')")
    rig.gates[chat].set()
    assert ((await rig.bus.wait(call_id)).state, len(stops), rig.paid[chat]) == ("succeeded", 1, [])
