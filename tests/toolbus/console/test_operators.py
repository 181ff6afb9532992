"""A busy operator's day in Chromium: races with colleagues, slips, long lists and outages."""

import json
import re
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import anyio
import pytest
from anyio.to_thread import run_sync
from playwright.async_api import expect
from typer.testing import CliRunner

import toolbus
from tests.kit import until
from tests.toolbus.console.browsing import PHONE, press
from tests.toolbus.deploy import company
from toolbus.cli import permissions
from toolbus.cli.results import print_result
from toolbus.console import serve_console
from toolbus.core import Core
from toolbus.deploy.binary import find_server
from toolbus.deploy.process import NatsProcess
from toolbus_actors.runtime.credentials import load_credentials


async def test_whoever_comes_second_is_told_that_nothing_was_recorded_and_who_came_first(open_page, scene):
    grace = await scene.add_operator("grace")
    pages = [await open_page(login=grace), await open_page()]
    approved, denied, cancelled, repeated = [await scene.park(f"R-{number}") for number in range(4)]

    async def told(page, text, call_id):
        notice = page.locator("#notice")
        await expect(notice).to_contain_text(text)
        await expect(notice).to_have_class("banner warn" if text.startswith("Nothing") else "banner good")
        await expect(notice.get_by_role("link", name="refund_order")).to_have_attribute("href", re.compile(call_id))

    for order, call_id, button, did in (("R-0", approved, "Approve", "approved"), ("R-1", denied, "Deny", "denied")):
        for page in pages:
            await page.goto("./approvals")
        for page, text in zip(pages, (f"You {did}", f"Nothing was recorded. grace already {did}"), strict=True):
            await press(page.locator("article", has_text=f'"{order}"'), button)
            await told(page, text, call_id)
    await scene.bus.cancel(cancelled, by="linus")
    await press(page.locator("article", has_text='"R-2"'), "Deny")
    await told(page, "Nothing was recorded. linus already cancelled", cancelled)
    # Someone else has used the same link.
    await scene.bus.approve(repeated, by="dev")
    await press(page, "Approve")
    await told(page, "Nothing was recorded. dev already approved", repeated)


async def test_a_cancel_or_a_resolution_after_the_calls_own_result_records_nothing(page, scene):
    for name, options, button, said in (
        ("cancelled", {}, "Cancel the call", "The call had already ended. Its state is succeeded."),
        ("resolved", {"timeout": 0.1}, "Resolve", "Its worker has reported that this call succeeded"),
    ):
        made = await scene.bus.session("s", principal="p", tools=["pack"]).submit("pack", {"name": name}, **options)
        await scene.reaches(made.call_id, "unknown" if options else "running")
        await page.goto(f"./calls/{made.call_id}")
        await page.get_by_label("Live updates").uncheck()
        if options:
            await page.get_by_label("It failed").check()
        scene.packed[name].set()
        await scene.reaches(made.call_id, "succeeded")
        await press(page, button)
        await expect(page.locator("#notice.warn")).to_contain_text(f"Nothing was recorded. {said}")


async def test_an_approval_passes_no_limit_that_its_page_did_not_show(page, scene, capsys):
    first, second = [await scene.park(f"V-{n}", 4000, principal="vip-late", needs_approval=True) for n in "12"]
    await page.goto("./approvals")
    await expect(page.get_by_text("Over limit")).to_have_count(0)
    await scene.bus.approve(first, by="grace")
    print_result(await scene.bus.approve(second, by="grace"), json=False)
    said = f"over the limit daily-refunds. To let it run: toolbus approve {second} --parking 2"
    assert said in capsys.readouterr().err
    card = page.locator("article", has_text='"V-2"')
    await press(card, "Approve")
    await expect(page.locator("#notice")).to_contain_text("Nothing was recorded. grace already approved")
    await expect(card).to_contain_text("Over limit")
    await press(card, "Approve")
    assert (await scene.bus.wait(second, 30)).output == 4000


async def test_no_effect_from_an_old_page_does_not_overrule_a_colleagues_resolution(page, scene):
    call_id = (await scene.call("charge_card", {"order_id": "O-1"})).call_id
    await page.goto("./unknown")
    await page.get_by_label("It had no effect").check()
    await scene.bus.resolve(call_id, state="failed", ran="yes", by="grace")
    await press(page, "Resolve")
    await expect(page.locator("#notice")).to_contain_text("Nothing was recorded. grace already resolved")
    assert (await scene.bus.wait(call_id, 0)).error.ran == "yes"


async def test_call_back_call_makes_one_call_unless_the_operator_asks_for_another(page, scene):
    await page.goto("./tools/refund_order")
    await page.get_by_label("Input as JSON").fill('{"order_id": "B-1", "amount_cents": 70}')
    await press(page, "Call refund_order")
    await expect(page.locator("[data-shows=output]")).to_have_text("70")
    await page.go_back()
    await expect(page.get_by_label("Input as JSON")).to_have_value(re.compile("B-1"))
    await press(page, "Call refund_order")
    await expect(page.locator("#notice")).to_contain_text("the tool did not run again")
    assert scene.refunds.count(("B-1", 70)) == 1
    await page.get_by_role("link", name="Make another call like it").click()
    await press(page, "Call refund_order")
    await until(lambda: scene.refunds.count(("B-1", 70)) == 2)


async def test_an_output_that_was_typed_and_then_hidden_does_not_stop_a_resolution(page, scene):
    call_id = (await scene.call("charge_card", {"order_id": "H-1"})).call_id
    await page.goto("./unknown")
    await page.get_by_label("It succeeded").check()
    await page.get_by_label("Output as JSON").fill("12")
    await page.get_by_label("It failed").check()
    await press(page, "Resolve")
    await expect(page.locator("#notice")).to_contain_text("You resolved this call as failed.")
    assert await scene.state_of(call_id) == "failed"


async def test_an_approver_changes_the_input_after_seeing_the_difference(page, scene):
    call_id = await scene.park("E-1", 2**63 - 1)
    await page.goto("./approvals")
    await page.get_by_role("link", name="Change the input").click()
    field = page.get_by_label("Input as JSON")
    original = await field.input_value()
    await field.fill(original.replace(str(2**63 - 1), "5,000"))
    await press(page, "Show the difference")
    await expect(page.get_by_role("alert")).to_contain_text("Not valid JSON")
    await field.fill(original.replace(str(2**63 - 1), '"many"'))
    await press(page, "Show the difference")
    await press(page, "Approve with this input")
    await expect(page.get_by_role("alert")).to_contain_text(re.compile("Nothing was changed.*amount_cents"))
    await field.fill((await field.input_value()).replace('"many"', "5000"))
    await press(page, "Show the difference")
    changed = ['"amount_cents": 9223372036854775807,', '"amount_cents": 5000,']
    await expect(page.locator("del, ins")).to_have_text(changed)
    await press(page, "Approve with this input")
    await expect(page.locator("#notice")).to_contain_text("You approved this call with a changed input.")
    await expect(page.locator("h1")).to_have_text("Approvals")
    assert (await scene.bus.wait(call_id, 30)).output == 5000
    await page.locator("#notice").get_by_role("link").click()
    await expect(page.locator(".timeline :is(del, ins)")).to_have_text(changed)


async def test_a_denials_message_reaches_the_model_and_its_reason_does_not(page, scene):
    call_id = await scene.park("N-1")
    await page.goto("./approvals")
    await page.get_by_label("Message for the model").fill("Offer 50 euros instead.")
    await page.get_by_label("Reason").fill("Looks like fraud")
    await press(page, "Deny")
    told = json.dumps((await scene.bus.wait(call_id, 30)).for_model())
    assert ("Offer 50 euros instead." in told, "fraud" in told) == (True, False)


async def test_in_a_list_of_fifty_approvals_on_a_phone_the_next_takes_the_place_of_the_last(open_page, scene):
    worker = toolbus.Worker("payroll")

    @worker.tool(effect="destructive")
    async def pay(number: int) -> None:
        """Pay a salary."""

    copy = await scene.testbed.add_worker(worker)
    ids = [(await scene.call("pay", {"number": number}, needs_approval=True)).call_id for number in range(50)]
    await copy.stop()
    page = await open_page(viewport=PHONE)
    await page.goto("./approvals")
    await expect(page.locator("article").first).to_contain_text("No worker for pay is up.")
    await expect(page.locator("pre")).to_have_text([f'{{ "number": {number} }}' for number in range(20)])

    async def deny(*numbers):
        """The first is looked for. Each of the others must then be on the screen, right below the notice."""
        card = page.locator(f"article[aria-labelledby=call-{ids[numbers[0]]}]")
        for number in numbers:
            await press(card, "Deny")
            await expect(page.locator("#notice:focus")).to_contain_text(ids[number])
            card = page.locator("#notice + article, #notice + #inbox > article:first-child")
            if number != numbers[-1]:
                await expect(card.locator("pre")).to_be_in_viewport(ratio=1)

    # The operator passes over a page and one call, while a colleague answers most of the rest.
    await page.get_by_role("link", name="Next page").click()
    await deny(21, 22)
    for call_id in ids[2:20] + ids[24:48]:
        await scene.bus.deny(call_id, by="grace")
    await deny(23, 48, 49)
    # After the last page comes what is left of the first.
    await deny(20, 0, 1)
    await expect(page.get_by_text("Nothing waits for approval")).to_be_visible()


async def test_a_principal_is_erased_only_after_a_confirmation(page, scene):
    await scene.call("lookup_order", {"order_id": "G-1"}, principal="Mallory Moe")
    await scene.park("G-2", principal="Mallory Moe")
    kept = await scene.call("lookup_order", {"order_id": "G-3"}, principal="Mallory")
    await page.goto("./calls")
    await page.get_by_role("link", name="Erase a principal").click()
    await page.get_by_label("App").fill("default")
    await page.get_by_label("Principal").fill("Mallory Moe")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("holds 2 of their calls. 1 of those is unfinished")).to_be_visible()
    await page.locator("form.card").evaluate("form => { form.noValidate = true }")
    await press(page, "Erase for good")
    await expect(page.get_by_role("alert")).to_contain_text("Nothing was erased.")
    await page.go_back()
    await page.get_by_label("cannot be undone").check()
    await press(page, "Erase for good")
    await expect(page.locator("#notice")).to_contain_text("Erased calls: 2.")
    assert "Mallory" not in await page.content()
    assert [each.call_id for each in await scene.bus.calls(search="mallory")] == [kept.call_id]


async def test_a_name_with_extra_spaces_does_not_pass_for_another(page, scene):
    await scene.park("W-1", principal=" Ada  Lee ")
    for path in ("./approvals", "./erase?app=default&principal=+Ada++Lee+"):
        await page.goto(path)
        await expect(page.locator("article, form.card")).to_contain_text("U+0020Ada U+0020LeeU+0020")


async def test_removing_the_consoles_own_operator_stops_nobody_else(open_page, scene):
    runner, other = await scene.add_operator("runner"), await scene.add_operator("other")
    async with serve_console(runner, scene.testbed.settings) as link:
        removed, page = await open_page(link), await open_page(link, other)
        call_id = await scene.park("O-1")
        await scene.remove_operator(runner)
        await removed.goto("./approvals")
        await expect(removed.get_by_role("alert")).to_contain_text("that operator has been removed")
        await page.goto("./approvals")
        await press(page, "Approve")
        assert (await scene.bus.wait(call_id, 30)).ok


@pytest.mark.logs_error("web: Permissions Violation")
async def test_an_operator_signs_in_with_a_creds_file_and_the_page_for_an_absent_bus_recovers(browser, tmp_path):
    arguments = ["--app", "web", "--operator", "ops", "--operator", "grace", "--format", "json"]
    config, url = company.operator_mode(tmp_path, json.loads(CliRunner().invoke(permissions.app, arguments).stdout))
    core = Core(load_credentials("core", url, tmp_path / "core.creds"), toolbus.Settings(), tmp_path)
    own = load_credentials("app", url, tmp_path / "ops.creds")
    with NatsProcess(find_server(), config, tmp_path / "log") as server:
        async with (
            core.serve(),
            serve_console(own, toolbus.Settings(unavailable_after=1)) as link,
            await browser.new_page() as page,
        ):
            await page.goto(link.partition("/sign-in")[0] + "/limits")
            await page.get_by_text("Use a key instead").click()
            for name, then in (("web", "not the key of an operator"), ("grace", "Signed in as grace")):
                await page.get_by_label(".creds or NKey file").set_input_files(tmp_path / f"{name}.creds")
                await expect(page.get_by_label("The file's text")).not_to_be_empty()
                await press(page, "Sign in")
                await expect(page.locator("body")).to_contain_text(then)
            server.kill()
            await page.reload()
            await expect(page.locator("h1")).to_have_text("The bus does not answer")
            await run_sync(server.start)
            await expect(page.locator("h1")).to_have_text("Limits", timeout=90_000)


async def test_the_slowest_call_is_plotted_within_a_tenth(page, scene):
    made = await scene.bus.session("s", principal="p", tools=["bake"]).submit("bake")
    await scene.reaches(made.call_id, "running")
    began = time.time()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(scene.testbed.advance, 63)
        await until(lambda: time.time() - began >= 63)
        scene.packed["bake"].set()
    await scene.reaches(made.call_id, "succeeded")
    (call,) = await scene.bus.calls(tool="bake")
    await page.goto("./tools/bake")
    seconds = float((await page.locator(".legend .p99 b").inner_text()).removesuffix(" s"))
    assert abs(seconds / (call.finished_at - call.created_at) - 1) <= 0.1


async def test_yesterdays_failed_refund_is_found_from_the_list(open_page, scene):
    # At half past midnight there, it is still the day before in UTC.
    zone = ZoneInfo("Asia/Tokyo")
    now = datetime.now(zone)
    yesterday = (now + timedelta(days=1)).replace(hour=0, minute=30)

    async def refund(order_id, cents, principal="Ada Lovelace"):
        return await scene.call("refund_order", {"order_id": order_id, "amount_cents": cents}, principal=principal)

    await refund("A-0", -1)
    await scene.testbed.advance(yesterday - now)
    wanted = await refund("A-2", -1)
    for other in (("A-3", -1), ("A-2", 5), ("A-2", -1, "Ada Byron")):
        await refund(*other)
    await scene.testbed.advance(timedelta(days=1))
    await refund("A-4", -1)

    page = await open_page(timezone_id=zone.key, locale="en-GB")
    await page.goto("./calls")
    await page.get_by_label("Search").fill("ada lovelace refund")
    for label in ("From", "To"):
        await page.get_by_label(label, exact=True).fill(yesterday.date().isoformat())
    await page.get_by_label("State").select_option("failed")
    await press(page, "Find")
    await expect(page.locator(".glimpse")).to_have_text([re.compile("A-3"), re.compile("A-2")])
    row = page.locator("tr", has_text="A-2")
    await expect(row.locator("time")).to_contain_text("00:3")
    await expect(row.get_by_role("link", name="refund_order")).to_have_attribute("href", re.compile(wanted.call_id))


async def test_calls_are_found_by_business_id_and_by_lane(page, scene):
    for name in ("box-1", "box-12"):
        scene.packed[name].set()
        await scene.call("pack", {"name": name})
    for label, value in (("Business id", "pack:box-1"), ("Lane", "shelf:box-1")):
        await page.goto("./calls")
        await page.get_by_text("Match a whole value").click()
        await page.get_by_label(label, exact=True).fill(value)
        await page.keyboard.press("Enter")
        await expect(page.locator(".glimpse")).to_have_text(['{"name":"box-1"}'])
