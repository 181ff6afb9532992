"""Flows, conversations, sessions and limits in Chromium, and every page on a phone."""

import re

import pytest
from playwright.async_api import expect

from tests.kit import until
from tests.toolbus.console.browsing import MARKUP, PHONE, faults_of, press, tab_to


@pytest.fixture(scope="module", autouse=True)
async def with_desk(scene):
    await scene.restart_desk()


async def test_a_flow_shows_its_steps_as_a_tree_on_a_time_line(page, scene):
    flow = await scene.call("exchange", {"order_id": "T-1"})
    await page.goto("./")
    await page.get_by_role("link", name="Waiting flows").click()
    await page.locator("article", has_text="Where should T-1 go?").get_by_role("link", name="exchange").click()
    await expect(page.locator(".step .name")).to_have_text(
        ["label", "take_back", "lookup_order", "refund_order", "address"]
    )
    await expect(page.locator(".steps .steps .state")).to_have_text(["succeeded", "succeeded"])
    await expect(page.locator(".steps").first).to_contain_text('"label for T-1"')
    _, inner, lookup, refund, wait = [await each.bounding_box() for each in await page.locator(".step .bar").all()]
    assert inner["x"] < lookup["x"] < refund["x"] <= inner["x"] + inner["width"] <= wait["x"] + 3

    await page.locator(".steps").get_by_role("link", name="refund_order").click()
    await expect(page.get_by_label("Details").get_by_role("link", name="take_back")).to_be_visible()
    await page.goto(f"./calls/{flow.call_id}")
    await page.get_by_role("button", name="Cancel the flow").click()
    await expect(page.locator(".title .state")).to_have_text("cancelled")


async def test_a_long_flow_shows_its_steps_in_pages(page, scene):
    await page.goto(f"./calls/{(await scene.call('count', {'steps': 105})).call_id}")
    await expect(page.locator(".step .name").first).to_have_text("number-5")
    await page.get_by_role("link", name="Earlier steps").click()
    await expect(page.locator(".step .name").first).to_have_text("number-0")
    await expect(page.locator(".step")).to_have_count(100)


async def test_a_question_is_answered_by_keyboard_and_a_late_answer_does_not_reach_the_next_one(page, scene):
    flow = await scene.call("exchange", {"order_id": "Q-1"})
    await page.goto(f"./calls/{flow.call_id}")
    await tab_to(page, "street")
    for text in ("Main St", "2.5", "f"):
        await page.keyboard.type(text)
        await page.keyboard.press("Tab")
    await tab_to(page, "Send the answer")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text(re.compile("Nothing was changed.*floor"))
    # A live update must leave what was typed alone.
    await scene.park("Q-2")
    await expect(page.locator("#count-approvals")).to_have_text("1")
    await expect(page.get_by_label("street")).to_have_value("Main St")

    late = await page.context.new_page()
    await late.goto(page.url.removesuffix("/answer"))
    for label, text in (("street", "Late St"), ("floor", "1")):
        await late.get_by_label(label).fill(text)
    await late.get_by_label("speed").select_option("slow")
    await page.get_by_label("floor").fill("2")
    await page.get_by_label("ring").select_option("No")
    await press(page, "Send the answer")
    await expect(page.locator("#notice")).to_contain_text("You answered this flow's question.")
    await press(late, "Send the answer")
    await expect(late.locator("#notice")).to_contain_text("Nothing was recorded. dev already answered this question.")

    second = {"street": "Side St", "floor": 0, "speed": "slow", "ring": True, "note": "Hi"}
    await scene.bus.signal(flow.call_id, "address", second)
    first = {"street": "Main St", "floor": 2, "speed": "fast", "ring": False, "note": None}
    assert (await scene.bus.wait(flow.call_id, 30)).output == [first, second]


async def test_a_paused_flow_is_counted_shows_both_calls_and_is_resumed_or_cancelled(page, scene):
    resumed, cancelled = await scene.pause("P-1", "P-2")
    await page.goto("./")
    await page.get_by_role("link", name="Paused flows 2").click()
    await expect(page.locator("#count-flows")).to_have_text("2")
    await expect(page.locator("article")).to_contain_text(["P-2", "P-1"])
    await page.locator("article", has_text="P-1").get_by_role("link").click()
    (write,) = await scene.bus.calls(parent=resumed)
    note = (await scene.bus.input(write.call_id))["note"]
    await expect(page.locator("[data-side=recorded]")).to_contain_text(note)
    await expect(page.locator("[data-side=wanted]")).to_contain_text(re.compile(f'"note": "(?!{note})'))
    await expect(page.locator("del")).to_contain_text([note])

    # The page now shows a pause that is over, and what it would skip has not been read.
    await page.get_by_label("Skip what is on record").check()
    await scene.bus.resume(resumed, by="grace")
    await scene.reaches(resumed, "paused")
    await page.get_by_role("button", name="Resume").click()
    await expect(page.locator("#notice")).to_contain_text("Nothing was recorded. The flow has been resumed and has")
    assert scene.refunds.count(("P-1", 300)) == 1
    await page.get_by_label("Skip what is on record").check()
    await page.get_by_role("button", name="Resume").click()
    await expect(page.locator("#notice")).to_contain_text("You resumed this flow, skipping its recorded writes.")
    assert ((await scene.bus.wait(resumed, 30)).ok, scene.refunds.count(("P-1", 300))) == (True, 2)

    await page.goto(f"./calls/{cancelled}")
    await page.get_by_role("button", name="Cancel the flow").click()
    await expect(page.locator("#notice")).to_contain_text("You asked to cancel this call.")
    await scene.reaches(cancelled, "cancelled")


async def test_a_conversation_reads_as_one_with_its_tokens_and_cost(page, scene):
    flow = await scene.call("support", {"question": "Where is C-1"})
    last, *_ = await scene.bus.calls(parent=flow.call_id)
    said = ["You assist a shop.", "Where is C-1", "Calls lookup_order", "Teapot", "I found this:"]
    for call_id in (flow.call_id, last.call_id):
        await page.goto(f"./calls/{call_id}")
        await expect(page.locator(".message")).to_have_count(5)
        await expect(page.locator(".message")).to_contain_text(said)
        await expect(page.locator(".totals")).to_have_text("2 replies · 2,400 tokens in, 60 out · cost 0.2")


async def test_a_sessions_page_tells_its_story_in_order_and_no_other_users(page, scene):
    await scene.call("support", {"question": "Where is S-1"}, session="shared")
    await scene.call("lookup_order", {"order_id": "other-user"}, session="shared", principal="linus")
    denied = await scene.park("S-2", session="shared")
    await scene.bus.deny(denied, by="grace", message="Offer a voucher.")
    await page.goto(f"./calls/{denied}")
    await page.get_by_role("link", name="shared").click()
    told = ["flow began", "Where is S-1", "Teapot", "I found this:", "flow ended", "Offer a voucher."]
    await expect(page.locator("#story > :is(article, .turn)")).to_contain_text(told)
    await expect(page.locator("article").last).to_contain_text(re.compile(r"Denied\s*by grace at \d\d:\d\d:\d\d"))
    await expect(page.locator("main")).not_to_contain_text("other-user")


async def test_an_approval_names_its_flow_and_limit_and_the_limit_shows_who_is_nearest(page, scene):
    for principal, cents in (("vip-far", 1000), ("vip-near", 4500)):
        await scene.call("refund_order", {"order_id": "L-1", "amount_cents": cents}, principal=principal)
    flow = await scene.call("take_back", {"order_id": "L-2", "cents": 900}, principal="vip-near")
    await page.goto(f"./calls/{flow.call_id}")
    await expect(page.locator(".waits")).to_contain_text("The operator's approval of refund_order")
    await page.goto("./approvals")
    card = re.compile(r"Flow\s*take_back.*Over limit\s*daily-refunds\s*5000 in 24h", re.S)
    await expect(page.locator("article")).to_contain_text(card)
    await page.get_by_role("link", name="daily-refunds").click()
    rows = [re.compile(r"vip-near.*4,500 of 5,000", re.S), re.compile(r"vip-far.*1,000 of 5,000", re.S)]
    await expect(page.locator("tbody tr")).to_have_text(rows)


async def test_set_aside_events_are_delivered_again_for_one_call_or_for_all(page, scene):
    first, second = await scene.set_aside(2)
    scene.mailed.append("the server is up")
    await page.goto(f"./calls/{first}")
    await page.get_by_role("button", name="Deliver again").click()
    await expect(page.locator("#notice")).to_contain_text("1 event is being delivered to mail_label of desk again.")
    await until(lambda: scene.mailed[1:] == [first])
    await page.goto("./workers")
    await page.get_by_role("button", name="Deliver all again").click()
    await until(lambda: scene.mailed[1:] == [first, second])


async def test_every_page_keeps_text_as_text_fits_a_phone_is_legible_and_works_by_keyboard(open_page, scene):
    text = MARKUP + "W" * 60
    who = {"session": text, "principal": f"vip{text}"}
    (paused,) = await scene.pause(text, **who)
    (mailed,) = await scene.set_aside(1)
    asking = await scene.call("exchange", {"order_id": text}, **who)
    talk = await scene.call("support", {"question": f"{text} {text}"}, **who)
    await scene.call("charge_card", {"order_id": text}, **who)
    parked = await scene.park(text, note="\u202e p\u0430ypal", **who)
    page = await open_page(viewport=PHONE)

    async def check(shows_text=True):
        await expect(page.locator("main img:not(.preview, [alt='']), main script")).to_have_count(0)
        assert ("<img src=x onerror=" in await page.locator("main").inner_text()) >= shows_text, page.url
        assert await faults_of(page) == [], page.url

    calls = [f"calls/{each}" for each in (paused, asking.call_id, talk.call_id)]
    for path in ("", "approvals", "unknown", "flows", "flows?state=waiting", "limits", "calls", *calls):
        await page.goto(f"./{path}")
        await check()
    for link in (text, "Erase this principal"):
        await page.locator("main").get_by_role("link", name=link, exact=True).click()
        await page.wait_for_load_state()
        await check()
    await page.goto(f"./calls/{parked}/change")
    await check()
    await page.get_by_label("Input as JSON").fill('{"order_id": "A-1", "amount_cents": 100}')
    for button, then in (("Show the difference", "ins"), ("Approve with this input", "#notice")):
        await page.get_by_role("button", name=button).click()
        await page.locator(then).first.wait_for()
        await check()
    for path in (
        "tools",
        "tools/refund_order",
        "models",
        "workers",
        f"calls/{mailed}",
        "nothing",
        "../sign-in?token=x",
    ):
        await page.goto(f"./{path}")
        await check(shows_text=False)

    # The checks can fail.
    await page.evaluate(
        """() => {
            Object.assign(document.querySelector("h1").style, { color: "#888", width: "500px" });
            document.querySelector("button").tabIndex = -1;
        }"""
    )
    assert {fault.partition("<")[2][:2] for fault in await faults_of(page)} >= {"ht", "h1", "bu"}


async def test_a_history_that_is_sent_again_in_place_of_after_is_shown_once(page, scene):
    messages = [{"role": "user", "content": "Hi"}]
    for _ in range(2):
        reply = await scene.call("text-generation", {"messages": messages}, session="resent", model="talker")
        (call,) = reply.output["tool_calls"]
        asked = {"id": call["id"], "function": {"name": call["name"], "arguments": call["arguments"]}}
        messages += [
            {"role": "assistant", "content": reply.output["text"], "tool_calls": [asked]},
            {"role": "tool", "tool_call_id": call["id"], "content": "Nothing"},
            {"role": "user", "content": "Again"},
        ]
    await page.goto("./session?app=default&principal=ada&session=resent")
    await expect(page.locator(".message")).to_have_text([re.compile(each) for each in ("Hi", "look", "Again", "look")])
