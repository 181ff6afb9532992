"""The demo's page behind a proxy that breaks its connections."""

import itertools
import json
import os
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import anyio
import pytest
from playwright.async_api import expect

from tests.bridge.firefox import firefox_tab
from tests.bridge.proxy import proxy_to
from tests.bridge.rig import SECRET, eventually
from tests.bridge.test_browser import GatedShop, answered, ask, click, tabs_at
from toolbus.adapters.vercel import VercelChat
from toolbus.bridge import Bridge, BridgeClient, Limits, serve_http
from toolbus.demo.web.script import ScriptedModel
from toolbus.demo.web.serve import shop_app
from toolbus.demo.web.storefront import shop_catalog, stock, storefront_worker
from toolbus.testing import open_testbed

QUESTION = "Refund $3 of C-1"
TRANSCRIPT = [
    QUESTION,
    'refund-card · refund{"status":"applied"}',
    "I have refunded $3.00 of C-1.",
    'sales-chart · show{"status":"applied"}',
    'orders-table · show{"orders":11}',
    "The chart shows sales by item. The table has 11 orders.",
]
PAGE = """({
  lines: [...document.querySelectorAll(".bubble, .call, #messages .error:not(:empty)")].map((each) => each.textContent),
  live: document.querySelector("#connection").textContent === "Live",
  ready: !document.querySelector("#send").disabled,
  asks: Boolean(document.querySelector(".approval fieldset:enabled")),
  data: [".amount", "tbody tr:nth-child(7)"].map((place) => document.querySelector(place)?.textContent),
})"""
DATA = ["$3.00", "C-1LinusMilk frother$119.00$3.00"]


class PacedModel(ScriptedModel):
    """Says each word, and goes on when `pace(words so far)` returns."""

    def __init__(self):
        super().__init__(seconds_per_word=0)
        self.pace = None
        self.responses = 0

    async def respond(self, prompt, say):
        self.responses += 1
        said = []

        async def paced(word):
            said.append(word)
            await say(word)
            if self.pace:
                await self.pace("".join(said))

        return await super().respond(prompt, paced)


@dataclass
class Site:
    bus: object
    bridge: Bridge
    url: str
    shop: GatedShop
    model: PacedModel
    chat: str = field(default="")

    async def turn_ends(self):
        """As the server has it, whatever a tab has heard."""
        token = self.bridge.tokens.mint(principal="shopkeeper", chat=self.chat)
        async with BridgeClient(f"{self.url}/bridge", token) as client:
            await eventually(client.turns, lambda turns: turns[-1].state == "finished")

    async def ran_once(self):
        calls = await self.bus.calls(session=self.chat)
        made = sorted((call.tool, call.state, call.attempts) for call in calls if "_chat_" not in call.tool)
        assert made == [(tool, "succeeded", 1) for tool in ("list_orders", "refund_order", "sum_sales")]
        assert self.shop.rows("SELECT order_id, amount_cents FROM refunds") == [("C-1", 300)]
        assert self.model.responses == 3


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    shop, model = GatedShop(tmp_path_factory.mktemp("shop") / "shop.db"), PacedModel()
    shop.open.set()
    stock(shop)
    limits = Limits(keep_alive=0.2, requests_per_minute=100_000, turns_per_minute=1000)
    bridge = Bridge(shop_catalog(), chat=VercelChat(model), secret=SECRET, limits=limits)
    async with AsyncExitStack() as stack:
        testbed = await stack.enter_async_context(open_testbed(tmp_path_factory.mktemp("bus")))
        bus, server = await testbed.start(storefront_worker(shop)), testbed.server
        serving = bridge.serve(server.url, server.credentials("app"), worker_creds=server.credentials("worker"))
        await stack.enter_async_context(serving)
        url = await stack.enter_async_context(serve_http(bridge, app=shop_app(bridge, None), grace=1))
        yield Site(bus, bridge, url, shop, model)


@pytest.fixture
def site(served):
    served.chat, served.model.pace, served.model.responses = os.urandom(4).hex(), None, 0
    with served.shop.transaction() as db:
        db.execute("DELETE FROM refunds")
    yield served
    served.shop.open.set()


@pytest.fixture
async def proxy(site):
    async with proxy_to(site.url) as proxy:
        yield proxy


@pytest.fixture
async def tab(browser, site, proxy):
    async with tabs_at(browser, f"{proxy.url}/?chat={site.chat}") as open_tab:
        yield await open_tab()


async def ends_whole(site, tab):
    whole = {"lines": TRANSCRIPT, "live": True, "ready": True, "asks": False, "data": DATA}
    await eventually(lambda: tab.evaluate(PAGE), lambda page: page == whole)
    await site.ran_once()


async def break_at_every_event(site, proxy, tab, faults):
    """Each event is held back once. The model says its next word only when the page shows the last."""
    faults, broken, reloads = itertools.cycle(faults), set(), []
    page = await eventually(lambda: tab.evaluate(PAGE), lambda page: page["ready"])

    def fault(name, data):
        # A new connection brings a draft's words again, as one piece.
        event = (name, json.loads(data)["text"].split()[-1] if name == "words" else data)
        if name == "ready" or event in broken:
            return None
        broken.add(event)
        if (kind := next(faults)) == "reload":
            reloads.append(event)
        return "cut" if kind == "cut" else "stall"

    async def pace(said):
        while page["lines"][-1:] != [said]:
            await anyio.sleep(0.02)

    proxy.fault, site.model.pace = fault, pace
    await tab.evaluate(f"(document.forms.ask.question.value = '{QUESTION}', document.forms.ask.requestSubmit())")
    with anyio.fail_after(150):
        while (page["lines"], page["data"], page["ready"]) != (TRANSCRIPT, DATA, True):
            if reloads:
                reloads.clear()
                await tab.reload()
            page = await tab.evaluate(PAGE)
            if page["asks"]:
                await tab.evaluate("document.querySelector('.approval .primary')?.click()")
            said = [line for line in page["lines"] if " · " not in line]
            sentences = [line for line in TRANSCRIPT if " · " not in line]
            assert len(said) <= len(sentences) and all(map(str.startswith, sentences, said)), said
            await anyio.sleep(0.05)
    proxy.fault = lambda *_: None
    await ends_whole(site, tab)
    words = {word for line in (TRANSCRIPT[2], TRANSCRIPT[5]) for word in line.split()}
    assert {word for name, word in broken if name == "words"} == words
    assert {name for name, _ in broken} >= {"answer", "call", "turn", "runs"}


@pytest.mark.parametrize("fault", ["cut", "stall", "reload"])
async def test_a_turn_ends_the_same_when_its_connection_breaks_at_every_event(site, proxy, tab, fault):
    await break_at_every_event(site, proxy, tab, [fault])


async def test_in_firefox_a_turn_ends_the_same_when_its_connection_breaks_at_every_event(site, proxy, tmp_path):
    async with firefox_tab(tmp_path) as tab:
        await tab.goto(f"{proxy.url}/?chat={site.chat}")
        await break_at_every_event(site, proxy, tab, ["cut", "stall", "reload"])


async def test_a_turn_ends_while_the_network_is_away_and_the_page_then_gets_all_of_it(site, proxy, tab):
    await ask(tab, QUESTION)
    await expect(tab.get_by_role("button", name="Approve")).to_be_visible()
    site.shop.open.clear()
    await click(tab, "Approve")
    await expect(tab.locator(".call")).to_contain_text("running")
    proxy.down = True
    proxy.cut()
    await expect(tab.locator("#connection")).to_have_text("Reconnecting")
    site.shop.open.set()
    await site.turn_ends()
    await site.ran_once()
    proxy.down = False
    await ends_whole(site, tab)
    await tab.reload()
    await ends_whole(site, tab)


@pytest.mark.parametrize("trouble", ["503", "offline"])
async def test_an_approval_is_sent_until_it_arrives(site, proxy, tab, trouble):
    await ask(tab, QUESTION)
    await expect(tab.get_by_role("button", name="Approve")).to_be_visible()
    if trouble == "503":
        proxy.refuses = b"/approve"
        await click(tab, "Approve")
    else:
        await tab.context.set_offline(True)
        await expect(tab.locator("#connection")).to_have_text("Reconnecting")
        await click(tab, "Approve")
        await expect(tab.get_by_role("group", name="Approval")).to_contain_text("Sending your answer")
        await tab.context.set_offline(False)
    await ends_whole(site, tab)
    assert proxy.refuses is None


async def test_both_calls_of_a_step_run_when_the_connection_is_cut_at_the_first(site, proxy, tab):
    def fault(name, _data):
        proxy.down = name == "call"
        return "cut" if proxy.down else None

    proxy.fault = fault
    await ask(tab, "Show sales and orders")
    await expect(tab.locator("#connection")).to_have_text("Reconnecting")
    await site.turn_ends()
    proxy.fault, proxy.down = lambda *_: None, False
    await answered(tab, TRANSCRIPT[-1])
    await expect(tab.locator(".call.done")).to_have_count(2)


async def test_a_connection_that_goes_silent_is_shown_as_lost_and_replaced(proxy, tab):
    proxy.down = True
    proxy.stall()
    await expect(tab.locator("#connection")).to_have_text("Reconnecting")
    await ask(tab, "Grace's orders")
    proxy.down = False
    await answered(tab, "The table has 3 orders.")
    await expect(tab.locator("#connection")).to_have_text("Live")


async def test_stop_ends_a_turn_in_mid_sentence_for_every_tab(site, tab):
    site.model.pace = lambda _said: anyio.sleep_forever()
    await ask(tab, "Grace's orders")
    await expect(tab.locator(".bubble.assistant")).to_have_text("The")
    await tab.reload()
    await expect(tab.locator(".bubble.assistant")).to_have_text("The")
    await click(tab, "Stop")
    await expect(tab.get_by_role("button", name="Send")).to_be_enabled()
    (turn,) = await site.bus.calls(session=site.chat, tool="bridge_chat_turn")
    assert turn.state == "cancelled"


async def test_a_tab_that_is_open_forgets_an_erased_chat_with_its_next_stream(site, proxy, tab):
    await ask(tab, "Grace's orders")
    await answered(tab, "The table has 3 orders.")
    await expect(tab.locator("tbody tr")).to_have_count(3)
    await site.bus.erase(principal="shopkeeper", by="ops")
    proxy.cut()
    await expect(tab.locator(".bubble, .call, tbody tr")).to_have_count(0)
