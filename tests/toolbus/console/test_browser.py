"""The console in Chromium."""

import re

from playwright.async_api import expect

from tests.toolbus.console.browsing import MARKUP, tab_to
from tests.toolbus.console.scene import PAGE_FROM_A_TOOL, PASSWORD_IN_ERROR
from toolbus_contracts.lifecycle.records import Decided, Finished


async def test_a_call_is_approved_by_keyboard_alone_and_the_approver_is_recorded(page, scene):
    call_id = await scene.park("K-1", provenance={"provider": "acme", "model": "large"})
    await page.goto("./")
    await tab_to(page, "Approvals")
    await page.keyboard.press("Enter")
    await expect(page.locator("article")).to_contain_text(re.compile(r'"K-1".*acme / large.*rule', re.S | re.I))
    await tab_to(page, "Reason, for the record only")
    await page.keyboard.type("Checked with the customer")
    # In the text field, Enter must decide nothing.
    await page.keyboard.press("Enter")
    await tab_to(page, "Approve")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("You approved this call.")).to_be_visible()

    assert (await scene.bus.wait(call_id, 30)).ok
    assert scene.refunds.count(("K-1", 20_000)) == 1
    (decided,) = [each for each in (await scene.bus.history(call_id)).records if isinstance(each, Decided)]
    assert (decided.by, decided.via, decided.reason) == ("dev", "operator dev", "Checked with the customer")


async def test_a_button_takes_no_click_in_the_moment_after_it_appears(page, scene):
    call_id = await scene.park("C-1")
    await page.goto("./approvals")
    approve = page.get_by_role("button", name="Approve")
    # Show it anew, and hold that moment.
    await approve.evaluate("button => { button.parentNode.append(button); button.getAnimations()[0].pause() }")
    box = await approve.bounding_box()
    assert (
        await page.evaluate("([x, y]) => document.elementFromPoint(x, y).tagName", [box["x"] + 9, box["y"] + 9])
        == "DIV"
    )
    await approve.evaluate("button => button.getAnimations()[0].finish()")
    await approve.click()
    assert (await scene.bus.wait(call_id, 30)).ok


async def test_an_approver_sees_every_digit_and_every_hidden_character(page, scene):
    await scene.park("A\u202e21-\u200b", 2**63 - 1, note="\u05d0 100 200 p\u0430ypal")
    await page.goto("./approvals")
    shown = page.locator("pre")
    text = await shown.text_content()
    assert '"AU+202E21-U+200B"' in text
    assert "9223372036854775807" in text
    await expect(shown.locator("mark")).to_have_count(2)
    await expect(shown.locator("u")).to_have_text("\u0430")
    await expect(page.get_by_text("invisible or change the direction")).to_be_visible()
    # Left to itself, a browser draws the numbers after a Hebrew letter as 200 100.
    lefts = await shown.evaluate(
        """pre => {
            const walker = document.createTreeWalker(pre, NodeFilter.SHOW_TEXT);
            while (walker.nextNode() && !walker.currentNode.data.includes("100 200"));
            return ["100", "200"].map(number => {
                const range = new Range(), at = walker.currentNode.data.indexOf(number);
                range.setStart(walker.currentNode, at);
                range.setEnd(walker.currentNode, at + 3);
                return range.getBoundingClientRect().left;
            });
        }"""
    )
    assert lefts[0] < lefts[1]


async def test_a_long_input_is_approved_only_where_all_of_it_is_shown(page, scene):
    await scene.park("L-1", note=" " * 5000 + "the-end")
    await page.goto("./approvals")
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    await page.get_by_role("link", name="Read all of it").click()
    shown = page.locator("[data-shows=input]")
    await expect(shown).to_contain_text("the-end")
    assert await shown.evaluate("pre => pre.scrollWidth <= pre.clientWidth && pre.scrollHeight <= pre.clientHeight")
    await expect(page.get_by_role("button", name="Approve")).to_be_visible()


async def test_a_new_approval_appears_but_never_moves_the_one_being_read(page, scene):
    await page.goto("./approvals")
    await scene.park("M-1")
    await expect(page.locator("article")).to_have_count(1)
    await scene.park("M-2")
    await expect(page.get_by_text("There are changes")).to_be_visible()
    await expect(page.locator("#count-approvals")).to_have_text("2")
    await expect(page.locator("article")).to_contain_text("M-1")
    await page.get_by_role("link", name="Show them").click()
    await expect(page.locator("article")).to_have_count(2)


async def test_an_unknown_call_is_resolved_and_a_wrong_output_keeps_the_form(page, scene):
    call_id = (await scene.call("charge_card", {"order_id": "U-1"})).call_id
    await page.goto("./unknown")
    await expect(page.locator("article")).to_contain_text("The bank closed the connection.")
    await page.get_by_label("It succeeded").check()
    await page.get_by_label("Output as JSON").fill('"many"')
    await page.get_by_label("How you know").fill("Bank statement")
    await page.get_by_role("button", name="Resolve").click()
    await expect(page.get_by_role("alert")).to_contain_text("not an output of charge_card")
    await page.get_by_label("Output as JSON").fill("9007199254740993")
    await page.get_by_role("button", name="Resolve").click()
    await page.locator("#notice").get_by_role("link", name="charge_card").click()
    await expect(page.locator(".timeline")).to_contain_text("Resolved as succeeded by dev")

    assert (await scene.bus.wait(call_id)).output == 9007199254740993
    last = [each for each in (await scene.bus.history(call_id)).records if isinstance(each, Finished)][-1]
    assert last.detail == "Bank statement"


async def test_the_list_of_calls_is_filtered_paged_and_live(page, scene):
    for number in range(52):
        await scene.call("lookup_order", {"order_id": str(number)}, session="busy & long", principal="grace")
    await scene.call("track_parcel", {"order_id": "1"}, session="busy & long", principal="grace")
    await scene.call("lookup_order", {"order_id": "1"}, session="other", principal="linus")
    rows = page.locator("tbody tr")
    for query, count in (
        ("principal=linus", 1),
        ("session=other&app=default", 1),
        ("session=other&app=another", 0),
        ("principal=grace&tool=track_parcel", 1),
        ("principal=grace&state=failed", 1),
    ):
        await page.goto(f"./calls?{query}")
        await expect(rows).to_have_count(count)
    await page.goto("./calls")
    await page.get_by_text("Match a whole value").click()
    await page.get_by_label("Session", exact=True).fill("busy & long")
    await page.get_by_label("State").select_option("succeeded")
    await page.get_by_role("button", name="Find").click()
    await page.wait_for_url(re.compile("state=succeeded"))
    await expect(rows).to_have_count(50)
    await page.get_by_role("link", name="Older calls").click()
    await expect(rows).to_have_count(2)

    await page.mouse.move(0, 0)
    await page.goto("./calls?principal=linus")
    await scene.call("lookup_order", {"order_id": "2"}, principal="linus")
    await expect(rows).to_have_count(2)


async def test_text_from_models_and_tools_stays_text_on_every_page(page, scene):
    source = {"provider": MARKUP, "model": MARKUP, "tool_call_id": MARKUP}
    who = {"session": MARKUP, "principal": MARKUP, "key": MARKUP, "provenance": source}
    parked = await scene.park(MARKUP, **who)
    failed = await scene.call("track_parcel", {"order_id": MARKUP}, **who)
    refused = await scene.bus.session("s", principal="p", tools=[]).call(MARKUP)
    calls = [f"/calls/{each}" for each in (parked, failed.call_id, refused.call_id)]
    for path in ("/", "/approvals", "/calls", "/tools", "/tools/track_parcel", *calls, f'/calls?tool=">{MARKUP}'):
        await page.goto(f".{path}")
        await expect(page.locator("main img, main script")).to_have_count(0)
        if "?" not in path:
            await expect(page.locator("main")).to_contain_text("<img src=x onerror=")
    await expect(page.get_by_label("Tool", exact=True)).to_have_value(f'">{MARKUP}')


async def test_a_failed_calls_timeline_has_the_raw_error(page, scene):
    failed = await scene.call("track_parcel", {"order_id": "T-1"})
    await page.goto("./calls")
    await page.get_by_label("Call id", exact=True).fill(f" {failed.call_id.upper()} ")
    await page.keyboard.press("Enter")
    await expect(page.locator(".timeline strong")).to_have_text(["Accepted", "Attempt 1 started", "Failed"])
    await expect(page.locator(".timeline")).to_contain_text(PASSWORD_IN_ERROR)
    await expect(page.locator("section", has_text="What the caller was told")).not_to_contain_text(PASSWORD_IN_ERROR)


async def test_a_picture_is_shown_and_a_page_from_a_tool_is_only_downloaded(page, scene):
    made = await scene.call("print_label")
    await page.goto(f"./calls/{made.call_id}")
    await expect(page.locator("img.preview")).to_have_js_property("naturalWidth", 40)
    async with page.expect_download() as waiting:
        await page.get_by_role("link", name=made.output[1]).click()
    download = await waiting.value
    assert (download.suggested_filename, (await download.path()).read_bytes()) == (made.output[1], PAGE_FROM_A_TOOL)


async def test_a_model_that_failed_shows_in_the_timeline_and_as_cooling(page, scene):
    answered = await scene.call("text-generation", {"prompt": "Hi"})
    await page.goto(f"./calls/{answered.call_id}")
    story = r"Attempt 1 .*acme/large.*model-rate-limited.*HTTP 429.*Attempt 2 .*acme/small.*Succeeded"
    await expect(page.locator(".timeline")).to_contain_text(re.compile(story, re.S))
    await page.goto("./models")
    await expect(page.locator("tr", has_text="acme/large")).to_contain_text("cooling until")
    await expect(page.locator("tr", has_text="acme/small")).to_contain_text("healthy")
    await page.get_by_role("link", name="text-generation").first.click()
    await expect(page.get_by_label("Input as JSON")).to_have_value(re.compile('"prompt"'))


async def test_a_tool_is_tried_from_its_form_and_bad_input_is_explained(page, scene):
    await page.goto("./tools")
    await page.get_by_role("link", name="refund_order").click()
    await page.get_by_label("Input as JSON").fill('{"order_id": "F-1"}')
    await page.get_by_role("button", name="Call refund_order").click()
    await expect(page.get_by_role("alert")).to_contain_text("amount_cents")
    await page.get_by_label("Input as JSON").fill('{\n"order_id": "F-1",\n"amount_cents": 750}')
    await page.get_by_role("button", name="Call refund_order").click()
    await expect(page.locator("[data-shows=output]")).to_have_text("750")
    assert ("F-1", 750) in scene.refunds


async def test_a_running_call_shows_as_load_and_can_be_cancelled(page, scene):
    waiting = await scene.bus.session("s", principal="p", tools=["wait_for_stock"]).submit("wait_for_stock")
    await page.goto("./workers")
    await expect(page.locator("tbody tr", has_text="shop")).to_contain_text("1 of 32")
    await page.goto(f"./calls/{waiting.call_id}")
    await page.get_by_role("button", name="Cancel the call").click()
    await expect(page.locator(".title .state")).to_have_text("cancelled")
    await expect(page.locator(".timeline")).to_contain_text("Cancel requested by dev")


async def test_the_plots_count_a_tools_calls_and_fit_a_phone(page, scene):
    before = sum(
        each.count
        for tally in (await scene.bus.activity("24h", tool="track_parcel")).tallies
        for each in tally.outcomes
    )
    await scene.call("track_parcel", {"order_id": "P-1"})
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto("./tools/track_parcel")
    await page.get_by_role("link", name="24h").click()
    headlines = [f"{before + 1} in 24h", "100% of calls", re.compile("s median")]
    await expect(page.locator(".plot figcaption strong")).to_have_text(headlines)
    await expect(page.locator(".bar.failed").last).to_be_visible()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 390


async def test_signing_out_leads_to_the_form_which_leads_back(page, scene):
    await page.goto("./")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_label("Password")).to_be_visible()
    await page.goto("./calls?state=failed")
    own = scene.testbed.server.credentials("app")
    await page.get_by_label("Operator").fill(own.user)
    await page.get_by_label("Password").fill(own.password)
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("State")).to_have_value("failed")


async def test_another_port_gets_no_cookie_and_a_plain_or_a_colleagues_address_still_opens(browser, scene):
    async with await browser.new_context() as context:
        page = await context.new_page()
        await page.goto(scene.link)
        root = page.url
        assert await context.cookies(root)
        assert not await context.cookies(["http://127.0.0.1:1/", "http://127.0.0.1:1/calls", "http://127.0.0.1:1/~/"])
        for start in ("/", "/~of-a-colleague/"):
            await page.goto(f"{scene.address}{start}calls?state=failed", wait_until="commit")
            await expect(page).to_have_url(f"{root}calls?state=failed")
