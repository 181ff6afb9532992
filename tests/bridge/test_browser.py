"""The demo's page in real Chromium."""

import os
import re
import signal
import sys
import threading
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx
import pytest
from playwright.async_api import expect

from tests.bridge.rig import SECRET, eventually
from toolbus.demo.shop import CARRIER_PASSWORD, Shop
from toolbus.demo.web.storefront import stock, storefront_worker
from toolbus.testing import open_testbed

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
HOSTILE = '<img src=x onerror="window.attacked = 1"></td><script>window.attacked = 1</script>'
# A browser tool that counts its runs across reloads and tabs, and waits until the test lets it end.
PROBE = """async () => {
  const { controller } = await import("./shop.js");
  const execute = () => {
    localStorage.runs = Number(localStorage.runs ?? 0) + 1;
    return new Promise((resolve) => (window.finish = resolve));
  };
  controller.mount("probe", { read: { execute }, write: { execute } });
  window.probe = controller.store("probe").getSnapshot;
}"""


async def start_process(*command, env):
    process = await anyio.open_process([sys.executable, *command], stderr=None, env=os.environ | env)
    with anyio.fail_after(60):
        return process, re.search(r"^ready.*(http://\S+)", (await process.stdout.receive()).decode())[1]


async def stop_process(process, how=signal.SIGKILL):
    with suppress(ProcessLookupError):
        process.send_signal(how)
    await process.aclose()


class GatedShop(Shop):
    """Holds back the tools' transactions while `open` is clear."""

    open = threading.Event()

    def transaction(self):
        self.open.wait(60)
        return super().transaction()


@dataclass
class Site:
    bus: object
    shop: GatedShop
    env: dict
    process: object = None
    url: str = "http://127.0.0.1:0"

    async def start(self):
        host, port = Path(__file__).with_name("shop_host.py"), self.url.rpartition(":")[2]
        self.process, self.url = await start_process("-P", host, port, env=self.env)

    async def refunding(self, chat):
        await eventually(lambda: self.bus.calls(session=chat, tool="refund_order", state="running"))


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    shop = GatedShop(tmp_path_factory.mktemp("shop") / "shop.db")
    shop.open.set()
    stock(shop)
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        bus = await testbed.start(storefront_worker(shop), lease=4)
        site = Site(bus, shop, testbed.env | {"TOOLBUS_BRIDGE_SECRET": SECRET})
        await site.start()
        try:
            yield site
        finally:
            shop.open.set()
            await stop_process(site.process)


@pytest.fixture
def chat():
    return os.urandom(4).hex()


@asynccontextmanager
async def tabs_at(browser, url, viewport=LAPTOP):
    errors = []
    async with await browser.new_context(viewport=viewport) as context:
        context.on("weberror", lambda error: errors.append(error.error))

        async def open_tab(prepare=None):
            tab = await context.new_page()
            if prepare:
                await prepare(tab)
            await tab.goto(url)
            await expect(tab.locator("#connection")).to_have_text("Live")
            return tab

        yield open_tab
    assert not errors


@pytest.fixture
async def open_tab(browser, site, chat):
    async with tabs_at(browser, f"{site.url}/?chat={chat}") as open_tab:
        yield open_tab


async def ask(tab, text):
    await tab.get_by_label("Your message").fill(text)
    await tab.get_by_role("button", name="Send").click()


async def answered(tab, text):
    await expect(tab.locator(".bubble.assistant").filter(has_text=text)).to_have_count(1)
    await expect(tab.get_by_role("button", name="Send")).to_be_enabled()


async def shows(tab, component, status):
    await expect(tab.locator(f"#{component}")).to_have_attribute("data-status", status)


async def click(tab, button):
    await tab.get_by_role("button", name=button, exact=True).click()


async def test_one_question_updates_two_components_and_a_reload_shows_them_again(open_tab):
    tab = await open_tab()
    await ask(tab, "Show sales by customer and Grace's orders")
    for _ in range(2):
        await answered(tab, "The table has 3 orders.")
        await expect(tab.locator("#sales-chart .label")).to_have_text(["Ada", "Margaret", "Grace", "Linus"])
        await expect(tab.locator("tbody td:first-child")).to_have_text(["B-1", "B-2", "B-3"])
        await shows(tab, "refund-card", "idle")
        await tab.reload()
    await answered(tab, "The table has 3 orders.")
    transcript = str(await tab.evaluate("import('./shop.js').then((it) => it.controller.chat.getSnapshot())"))
    assert "applied" in transcript and "Pour-over" not in transcript
    await ask(tab, "Nobody's orders")
    await shows(tab, "orders-table", "empty")


async def test_a_refund_waits_for_approval_and_either_of_two_tabs_may_give_it(site, open_tab):
    first, second = await open_tab(), await open_tab()
    await ask(first, "Refund $1.50 of B-1")
    for tab in (first, second):
        await expect(tab.get_by_role("group", name="Approval")).to_contain_text("Refund $1.50 of order B-1?")
        await expect(tab.locator("#refund-card .status")).to_have_text("awaiting approval")
    assert site.shop.count_refunds("B-1") == 0
    await click(second, "Approve")
    for tab in (first, second):
        await answered(tab, "I have refunded $1.50")
        await expect(tab.locator("#refund-card .amount")).to_have_text("$1.50")
    assert site.shop.count_refunds("B-1") == 1


async def test_a_denied_refund_never_runs(site, open_tab):
    tab = await open_tab()
    await ask(tab, "Refund $2 of B-2")
    await click(tab, "Deny")
    await answered(tab, "The approver denied this call.")
    await shows(tab, "refund-card", "failure")
    assert site.shop.count_refunds("B-2") == 0


async def test_another_browser_gets_the_chat_and_its_prompt_and_may_change_the_amount(site, browser, open_tab, chat):
    first = await open_tab()
    await ask(first, "Refund $9 of A-1")
    await expect(first.get_by_role("group", name="Approval")).to_be_visible()
    async with tabs_at(browser, f"{site.url}/?chat={chat}") as open_other:
        other = await open_other()
        await expect(other.locator(".bubble.user")).to_have_text("Refund $9 of A-1")
        await other.get_by_text("Change the amount").click()
        await other.get_by_label("Amount in dollars").fill("4.10")
        await expect(other.get_by_role("group", name="Approval")).to_contain_text("Refund $4.10 of order A-1?")
        await click(other, "Approve")
        await answered(first, "I have refunded $4.10")
    await expect(first.get_by_role("group", name="Approval")).to_have_count(0)
    assert site.shop.rows("SELECT amount_cents FROM refunds WHERE order_id = 'A-1'") == [(410,)]


async def test_the_script_refunds_the_amount_that_was_written_or_asks(open_tab):
    tab = await open_tab()
    for written, amount in {"$1,200": "$1,200.00", "$.50": "$0.50", "12,50": "$12.50"}.items():
        await ask(tab, f"Refund {written} of A-2")
        await expect(tab.get_by_role("group", name="Approval")).to_contain_text(f"Refund {amount} of order A-2?")
        await click(tab, "Stop")
    for count, written in enumerate(["-5", "", "1.200", "5 or 6", "10%"], 1):
        await ask(tab, f"Refund {written} of A-2")
        await expect(tab.locator(".bubble.assistant").filter(has_text="How much")).to_have_count(count)
    await ask(tab, "update the chart")
    await answered(tab, "The chart shows")
    await expect(tab.locator(".bubble.assistant").last).to_have_text("The chart shows sales by item.")


async def test_on_a_phone_a_double_click_asks_once_amounts_are_whole_and_a_denial_has_no_receipt(site, browser, chat):
    async with tabs_at(browser, f"{site.url}/?chat={chat}", PHONE) as open_tab:
        tab = await open_tab()
        await tab.get_by_role("button", name="Refund $12 of A-1").dblclick()
        await click(tab, "Approve")
        await answered(tab, "The table has 11 orders.")
        await expect(tab.locator(".bubble.user")).to_have_count(1)
        await expect(tab.locator("#refund-card .amount")).to_have_text("$12.00")
        await expect(tab.locator("tbody tr")).to_have_count(11)
        too_wide = (
            "[...document.querySelectorAll('html, .card')].filter((it) => it.scrollWidth > it.clientWidth).length"
        )
        assert await tab.evaluate(too_wide) == 0
        await ask(tab, "Refund $5 of A-1")
        await tab.get_by_text("Change the amount").click()
        await tab.get_by_label("Why not").fill("Offer a voucher.")
        await click(tab, "Deny")
        await answered(tab, "That did not go through. Offer a voucher.")
        await expect(tab.locator("#refund-card .body")).to_have_text("Offer a voucher.")


async def test_a_flow_asks_its_question_and_for_its_childs_approval_in_the_chat(site, open_tab):
    tab = await open_tab()
    await click(tab, "Return C-2")
    await answered(tab, "goes on by itself")
    await expect(tab.locator("#refund-card .status")).to_have_text("waiting")
    await expect(tab.locator(".call")).to_contain_text("waiting for your answer")
    await tab.get_by_label("be picked up?").fill("1 Main Street")
    await click(tab, "Answer")
    await expect(tab.get_by_role("group", name="Approval")).to_contain_text("Refund $56.00 of order C-2?")
    await tab.reload()
    await click(tab, "Approve")
    await expect(tab.locator("#refund-card .amount")).to_have_text("$56.00")
    await expect(tab.locator(".call.done")).to_have_count(1)
    assert site.shop.count_refunds("C-2") == 1


async def test_a_reload_in_mid_call_shows_it_loading_and_then_its_one_result(site, open_tab, chat):
    tab = await open_tab()
    await ask(tab, "Refund $3 of C-1")
    site.shop.open.clear()
    await click(tab, "Approve")
    await site.refunding(chat)
    await tab.reload()
    await shows(tab, "refund-card", "loading")
    site.shop.open.set()
    await answered(tab, "I have refunded $3.00")
    await expect(tab.locator("#refund-card .amount")).to_have_text("$3.00")
    assert site.shop.count_refunds("C-1") == 1


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_when_the_tab_that_took_a_call_reloads_a_read_moves_on_and_a_write_is_unknown(open_tab, effect):
    owner, other = await open_tab(), await open_tab()
    await owner.evaluate(PROBE)
    await ask(owner, f"probe {effect}")
    await eventually(lambda: owner.evaluate("'finish' in window"))
    await other.evaluate(PROBE)
    await eventually(lambda: other.evaluate("probe().status === 'loading'"))
    assert await other.evaluate("'finish' in window") is False
    await owner.reload()
    if effect == "read":
        await eventually(lambda: other.evaluate("'finish' in window"))
        await other.evaluate("finish('by the other tab')")
        await answered(owner, "Done.")
        await eventually(lambda: other.evaluate("probe().props === 'by the other tab'"))
    else:
        await answered(owner, "must not be repeated")
        await eventually(lambda: other.evaluate("probe().error?.code === 'outcome-unknown'"))
    assert await other.evaluate("localStorage.runs") == ("2" if effect == "read" else "1")
    await ask(owner, "Dark theme")
    for tab in (owner, other):
        await expect(tab.locator("html")).to_have_attribute("data-theme", "dark")


async def test_markup_in_data_and_in_messages_stays_text(site, browser, chat):
    with site.shop.transaction() as db:
        db.execute("UPDATE orders SET item = ? WHERE id = 'D-2'", (HOSTILE,))
    # Without the page's own content security policy, which would hide a fault.
    async with await browser.new_context(bypass_csp=True) as context:
        tab = await context.new_page()
        await tab.goto(f"{site.url}/?chat={chat}")
        await expect(tab.locator("#connection")).to_have_text("Live")
        await ask(tab, f"Show sales and orders {HOSTILE}")
        for place in (".bubble.user", "#sales-chart", "#orders-table"):
            await expect(tab.locator(place)).to_contain_text(HOSTILE)
        assert await tab.evaluate("[window.attacked, document.querySelectorAll('main img, main script').length]") == [
            None,
            0,
        ]


async def test_a_secret_in_a_tools_exception_is_in_no_response(site, open_tab, chat):
    received, urls = [], []

    async def record(tab):
        await tab.expose_function("record", lambda text: received.append(text))
        tab.on("request", lambda request: urls.append(request.url))
        await tab.add_init_script(
            """const plain = fetch;
            window.fetch = async (...request) => {
              const response = await plain(...request);
              record(JSON.stringify([...response.headers]));
              response.clone().body.pipeThrough(new TextDecoderStream()).pipeTo(new WritableStream({ write: record }))
                .catch(() => {});
              return response;
            };"""
        )

    tab = await open_tab(record)
    await ask(tab, "Where is parcel A-2?")
    await answered(tab, "The tool failed unexpectedly.")
    (call,) = await site.bus.calls(session=chat, tool="track_parcel")
    assert CARRIER_PASSWORD in repr(await site.bus.history(call.call_id))

    async def both_streams_told():
        return all(sign in "".join(received) for sign in ("output-error", '"state":"failed"'))

    await eventually(both_streams_told)
    everything = "".join(received) + await tab.content()
    assert CARRIER_PASSWORD not in everything and SECRET not in everything
    assert not [url for url in urls if "eyJ" in url or not url.startswith((site.url, "data:"))]


async def test_a_turn_goes_on_when_the_bridge_is_killed_in_mid_call(site, open_tab, chat):
    tab = await open_tab()
    await ask(tab, "Refund $4 of D-1")
    site.shop.open.clear()
    await click(tab, "Approve")
    await site.refunding(chat)
    await stop_process(site.process)
    await expect(tab.locator("#connection")).to_have_text("Reconnecting")
    site.shop.open.set()
    await site.start()
    await answered(tab, "I have refunded $4.00")
    await expect(tab.locator("#refund-card .amount")).to_have_text("$4.00")
    await expect(tab.locator("#connection")).to_have_text("Live")
    assert site.shop.count_refunds("D-1") == 1


async def test_a_browser_read_whose_bridge_is_killed_ends_with_the_answer_of_its_one_run(site, open_tab):
    tab = await open_tab()
    await tab.evaluate(PROBE)
    await ask(tab, "probe read")
    await eventually(lambda: tab.evaluate("'finish' in window"))
    await stop_process(site.process)
    await tab.evaluate("finish('kept')")
    await site.start()
    await answered(tab, "Done.")
    await eventually(lambda: tab.evaluate("probe().props === 'kept'"))
    assert await tab.evaluate("localStorage.runs") == "1"


async def test_the_demo_command_serves_the_shop_with_no_key_and_leaves_nothing_behind(browser, tmp_path):
    # As in an install without extras, and with the address of another bus.
    main = "import sys; sys.modules['pydantic_ai'] = None; from toolbus.cli import main; main()"
    env = {"TMPDIR": str(tmp_path), "TOOLBUS_URL": "not this bus"}
    process, url = await start_process("-c", main, "demo", "--web", env=env)
    try:
        async with tabs_at(browser, url) as open_tab, httpx.AsyncClient() as http:
            assert (await http.get(url, headers={"host": "other.example"})).status_code == 400
            tab = await open_tab()
            await expect(tab.locator("#model")).to_contain_text("Scripted model")
            await click(tab, "Refund $12 of A-1")
            await click(tab, "Approve")
            await answered(tab, "The table has 11 orders.")
            await ask(tab, "Refund $28 of B-3")
            await expect(tab.get_by_role("button", name="Approve")).to_be_enabled()
            if path := os.environ.get("TOOLBUS_TEST_SCREENSHOT"):
                await tab.screenshot(path=path)
    finally:
        await stop_process(process, signal.SIGTERM)
    assert (process.returncode, list(tmp_path.iterdir())) == (0, [])
