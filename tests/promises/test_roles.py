"""What each party cannot do, on a deployment from `toolbus init` with its core running, with and without TLS."""

import stat
from contextlib import AsyncExitStack

import anyio
import msgspec
import pytest
from msgspec.structs import replace

import toolbus
from tests.deployments import reload_server
from tests.kit import until
from tests.promises.deployed import deploy
from tests.promises.hand_worker import hand_worker, spec
from tests.promises.harness import PATIENCE, Shop, journal_api, reaches, record_types
from tests.toolbus.deploy.plain_nats import allowed, connect, settle
from toolbus.deploy.tls import generate_certificates
from toolbus_contracts import subjects
from toolbus_contracts.calls import Abandon, CallRequest, Cancel, Decide, ReadInput, Resolve, Wait
from toolbus_contracts.core import Command, Route, Routed
from toolbus_contracts.policy import Verdict
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import encode
from toolbus_contracts.work import Beat, FetchResult, Goodbye, Hello, Job, Orders, Register, RunProgress, Subscribe

USERS = ["--app", "web,rival", "--approver", "desk", "--operator", "ops", "--bridge", "gate@web"]
USERS += ["--worker", f"shop={','.join(Shop.TOOLS)}", "--worker", "mail=send", "--worker", "bank=pay"]
WEB, RIVAL, MAIL = Peer("app", "web"), Peer("app", "rival"), Peer("worker", "mail")
POLICY = """
[[rule]]
tools = ["erase"]
decision = "ask"

[[rule]]
tools = ["*"]
decision = "allow"
"""


@pytest.fixture(scope="module", params=["--no-tls", "--tls"])
async def site(request, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "policy.toml"
    policy.write_text(POLICY)
    async with deploy(tmp_path_factory.mktemp("deployment"), request.param, *USERS) as site:
        await site.add_core(policy)
        site.tls, site.shop = request.param == "--tls", Shop()
        await site.add_worker(site.shop.worker())
        for user in ("web", "rival", "desk", "ops", "gate"):
            setattr(site, user, await site.connect(user))
        yield site


@pytest.fixture
def shop(site):
    site.shop.started.clear()
    return site.shop


def raw(site, peer):
    return connect(site.credentials(peer.name), peer.inbox)


async def ask(nc, subject, message):
    data = message if isinstance(message, bytes) else encode(message)
    return msgspec.json.decode((await nc.request(subject, data, PATIENCE)).data)


async def denied(nc, subject, message):
    nc.errors.clear()
    await nc.publish(subject, encode(message))
    await settle(nc)
    return len(nc.errors) == 1 and "permissions violation" in nc.errors[0]


def call_request(tool="write", name="forged", key="forged"):
    input = msgspec.Raw(encode({"name": name}))
    return CallRequest(request_id="r", principal="ann", session="raw", scope=[tool], tool=tool, key=key, input=input)


async def test_credentials_are_private_and_a_user_can_be_added_to_a_running_bus(site):
    site.init("--app", "late", "--worker", "extra=ping")
    reload_server(site.servers[0])
    files = {path.stem: stat.S_IMODE(path.stat().st_mode) for path in (site.folder / "creds").iterdir()}
    assert files.keys() >= {"web", "shop", "core", "gate", "ops", "late", "extra"}
    assert set(files.values()) == {0o600}
    extra = toolbus.Worker("extra")
    extra.tool(name="ping", effect="read", description="Answer.")(lambda: "pong")
    await site.add_worker(extra)
    for bus in (await site.connect("late"), site.web):
        assert (await bus.session("chat", principal="ann", tools=["ping"]).call("ping")).unwrap() == "pong"


async def test_a_server_with_tls_speaks_nothing_else_and_a_client_with_tls_accepts_nothing_else(site):
    credentials = site.credentials("web")
    host, port = credentials.urls[0].partition("://")[2].split(":")
    login = encode({"user": credentials.user, "pass": credentials.password, "verbose": False})
    async with await anyio.connect_tcp(host, int(port)) as stream:
        await stream.receive()
        await stream.send(b"CONNECT %b\r\nPING\r\n" % login)
        try:
            answered = b"PONG" in await stream.receive()
        except (anyio.EndOfStream, anyio.BrokenResourceError):
            answered = False
    assert answered != site.tls
    # Credentials that trust another authority, be the server's certificate foreign or missing.
    other = generate_certificates([host]).ca
    with pytest.raises(toolbus.ConfigError):
        async with toolbus.connect(creds=replace(credentials, tls_ca=other)):
            pass


async def test_an_app_cannot_reach_a_worker_or_the_executor_directly(site, shop):
    instance = next(each.instance for each in (await site.ops.status()).workers if each.worker == "shop")
    request = call_request("erase")
    identity = {"app": "web", "principal": "ann", "session": "raw", "key": "k", "tool": "erase"}
    job = Job(
        run="1.1",
        call_id="1",
        input=request.input,
        attempt=1,
        timeout=9,
        interrupt_after=9,
        max_output_bytes=99,
        **identity,
    )
    routed = Routed(
        app="web",
        reply=f"{WEB.inbox}.x",
        request=request,
        route=Route(version="v", effect="read", repeatable=True),
        verdict=Verdict(decision="allow", rule="mine"),
    )
    command = Command(role="operator", name="web", reply="x", request=msgspec.Raw(encode(Wait(call_id="1"))))
    async with raw(site, WEB) as nc:
        for subject, message in [
            (subjects.orders("shop", instance), Orders(mark=(2**60, 1), jobs=[job], start_by=1e18)),
            (subjects.ACCEPT, routed),
            (subjects.AUTHORIZE, routed),
            (subjects.COMMAND, command),
            (subjects.JOURNAL, routed),
            (subjects.work("shop"), Goodbye(instance=instance)),
            (subjects.event("web", "erase", "call.succeeded"), routed),
            ("$JS.API.STREAM.PURGE.TOOLBUS_JOURNAL", {}),
        ]:
            assert await denied(nc, subject, message), subject
        for subject in (subjects.orders("shop", instance), subjects.ACCEPT, subjects.JOURNAL, "toolbus.>", ">"):
            assert not await allowed(nc, "subscribe", subject), subject
        for subject in (subjects.call("web"), subjects.request(WEB)):
            for message in (routed, command):
                assert (await ask(nc, subject, message))["type"] == "Rejected"
    assert (await shop.session(site.web).call("write", {"name": "honest"})).ok
    assert shop.started == ["honest"]


@pytest.mark.logs_error("Permissions Violation for Subscription")
async def test_an_app_cannot_pose_as_another(site, shop):
    await shop.session(site.web).call("refund", {"name": "web", "order": 1}, key="k")
    async with toolbus.connect(creds=replace(site.credentials("rival"), app="web")) as posing:
        with pytest.raises(toolbus.Forbidden):
            await shop.session(posing).call("write", {"name": "forged"})
    async with raw(site, RIVAL) as nc:
        for app in ("web", "*"):
            assert await denied(nc, subjects.call(app), call_request())
        claiming = encode(call_request()).replace(b"{", b'{"app":"web",', 1)
        assert (await ask(nc, subjects.call("rival"), claiming))["type"] == "Rejected"
    own = await shop.session(site.rival).call("refund", {"name": "rival", "order": 1}, key="k")
    assert (own.output, own.replayed, shop.contexts["rival"].app) == ("rival", False, "rival")
    assert shop.started == ["web", "rival"]


async def test_an_app_cannot_read_or_touch_another_apps_calls_or_events(site, shop):
    cursor = await site.rival.cursor()
    async with raw(site, RIVAL) as nc:
        heard = await nc.subscribe("toolbus.events.rival.>")
        for subject in ("toolbus.events.web.>", "toolbus.events.*.>", "toolbus.events.>", f"{WEB.inbox}.>"):
            assert not await allowed(nc, "subscribe", subject), subject
        parked = await shop.session(site.web, "private").call("erase", {"name": "a"}, key="k")
        refusal = await shop.session(site.web, "private").call("erase", {})
        request_id = (await site.ops.history(parked.call_id)).records[0].request_id
        abandon = Abandon(request_id=request_id, principal="ann", session="private", tool="erase", key="k")
        await ask(nc, subjects.request(RIVAL), abandon)
        assert (await ask(nc, subjects.request(RIVAL), ReadInput(call_id=parked.call_id)))["code"] == "call-not-found"
        own = await shop.session(site.rival, "private").call("read", {"name": "own"})
        assert msgspec.json.decode((await heard.next_msg(PATIENCE)).data)["call_id"] == own.call_id
    for bus in (site.rival, site.desk):
        for call in (parked, refusal):
            for attempt in (bus.wait(call.call_id), bus.cancel(call.call_id), bus.approve(call.call_id, by="me")):
                with pytest.raises(toolbus.CallNotFound):
                    await attempt
        for attempt in (bus.calls(app="web"), anext(bus.events(app="web")), bus.history(parked.call_id), bus.status()):
            with pytest.raises(toolbus.Forbidden):
                await attempt
    assert [call.call_id for call in await site.rival.calls(session="private")] == [own.call_id]
    for filters in ({}, {"session": "private"}):
        assert (await anext(site.rival.events(after=cursor, **filters))).call_id == own.call_id
    with anyio.move_on_after(0.3):
        pytest.fail(repr(await anext(site.rival.events(call_id=parked.call_id))))
    assert {tool.parked for tool in await site.rival.tools()} == {0}
    assert await record_types(site.ops, parked) == ["Accepted"]


@pytest.mark.logs_error("Permissions Violation for Subscription")
async def test_an_app_cannot_approve_or_resolve_without_that_right(site, shop):
    parked = await shop.session(site.web).call("erase", {"name": "web"})
    unknown = await shop.session(site.web).call("write", {"name": "unsure"})
    credentials = site.credentials("web")
    async with AsyncExitStack() as stack:
        # A credentials file that its holder has edited gives no right.
        edited = [replace(credentials, approver=True), *(replace(credentials, operator=n) for n in ("web", "ops"))]
        for bus in (site.web, site.gate, *[await stack.enter_async_context(toolbus.connect(creds=c)) for c in edited]):
            for attempt in (
                bus.approve(parked.call_id, by="ops"),
                bus.deny(parked.call_id, by="ops"),
                shop.session(bus).approve(parked.call_id),
                bus.resolve(unknown.call_id, state="succeeded", by="ops"),
            ):
                with pytest.raises(toolbus.Forbidden):
                    await attempt
    async with raw(site, MAIL) as nc:
        approval = Decide(call_id=parked.call_id, approve=True, by="ops")
        assert await denied(nc, subjects.request(Peer("operator", "mail")), approval)
        assert (await ask(nc, subjects.work("mail"), approval))["type"] == "Rejected"
    assert await record_types(site.ops, parked) == ["Accepted"]
    own = await shop.session(site.desk).call("erase", {"name": "unsure"})
    with pytest.raises(toolbus.Forbidden):
        await shop.session(site.desk).approve(own.call_id)
    for bus, call, via in [(site.desk, own, "approver desk"), (site.ops, parked, "operator ops")]:
        await bus.approve(call.call_id, by="someone")
        await bus.wait(call.call_id)
        assert (await site.ops.history(call.call_id)).records[1].via == via
    with pytest.raises(toolbus.Forbidden):
        await site.desk.resolve(own.call_id, state="succeeded", by="ops")
    assert (await site.ops.resolve(own.call_id, state="succeeded", by="ops")).ok


async def test_a_worker_cannot_take_or_answer_another_workers_calls(site):
    session = site.web.session("bank", principal="ann", tools=["pay"])
    async with (
        hand_worker(site.credentials("bank"), "bank", "same-id") as bank,
        hand_worker(site.credentials("mail"), "mail", "same-id") as mail,
    ):
        await bank.offer(spec("pay"))
        await mail.offer(spec("send"))
        call = await session.submit("pay")
        register = Register(instance=mail.instance, spec=spec("pay"))
        for subject in (subjects.register("mail", "pay"), subjects.register("bank", "pay"), subjects.work("bank")):
            assert await denied(mail.nc, subject, register), subject
        for tool in ("*", ">"):
            assert await denied(mail.nc, subjects.register("mail", tool), register)
        assert (await mail.ask(subjects.register("mail", "send"), register))["type"] == "Rejected"
        for subject in (subjects.orders("bank", "same-id"), subjects.work("bank"), "toolbus.events.*.pay.>"):
            assert not await allowed(mail.nc, "subscribe", subject), subject
        await mail.report()
        run = (await bank.take()).run

        await mail.report(progress=[RunProgress(run=run, index=0, data=msgspec.Raw(b"1"))], held=[run])
        await mail.answer(run, "forged")
        await mail.ask(subjects.work("mail"), Goodbye(instance="same-id"))
        assert await record_types(site.ops, call) == ["Accepted", "Started"]
        await bank.answer(run, "real")
        assert (await session.wait(call.call_id)).unwrap() == "real"

        fetch = FetchResult(call_id=call.call_id)
        assert (await bank.ask(subjects.listen("bank", "pay"), fetch))["output"] == "real"
        assert (await mail.ask(subjects.listen("mail", "send"), fetch))["code"] == "call-not-found"
        for tool in ("pay", subjects.ALL_TOOLS):
            for message in (fetch, Subscribe(handler="spy", types=["call.succeeded"])):
                assert await denied(mail.nc, subjects.listen("mail", tool), message)
        assert await denied(mail.nc, subjects.call("mail"), call_request())
        assert mail.jobs == []


async def test_a_forged_reply_address_achieves_nothing(site, shop):
    parked = await shop.session(site.rival).call("erase", {"name": "a"})
    instance = next(each.instance for each in (await site.ops.status()).workers if each.worker == "shop")
    forged = [
        *(subjects.JOURNAL, subjects.ACCEPT, subjects.COMMAND, "$JS.API.STREAM.DELETE.TOOLBUS_JOURNAL"),
        *(subjects.orders("shop", instance), subjects.work("shop"), subjects.request(Peer("operator", "ops"))),
        *(subjects.event("web", "erase", "call.succeeded"), f"{WEB.inbox}.x.1", f"{subjects.CORE.inbox}.x.1"),
        *(f"{peer.inbox}{tail}" for peer in (RIVAL, MAIL) for tail in ("2.x", ".x\x00y", ".*")),
    ]
    attempts = {
        RIVAL: [
            (subjects.call("rival"), call_request()),
            (subjects.call("rival"), "malformed"),
            (subjects.request(RIVAL), Wait(call_id=parked.call_id, until="accepted")),
            (subjects.request(RIVAL), Cancel(call_id=parked.call_id)),
            (subjects.request(RIVAL), Resolve(call_id=parked.call_id, state="failed", by="me")),
            (f"{RIVAL.prefix}.unheard", "anything"),
        ],
        MAIL: [
            (subjects.work("mail"), Hello(instance="forged", concurrency=1)),
            (subjects.work("mail"), Beat(instance="forged")),
            (subjects.work("mail"), "malformed"),
            (subjects.register("mail", "send"), Register(instance="forged", spec=spec("send", once="{id}"))),
            (subjects.listen("mail", "send"), FetchResult(call_id=parked.call_id)),
        ],
    }
    core = site.credentials("core")
    async with connect(core) as watcher, journal_api(core) as api:
        seen = []

        async def note(message):
            seen.append(message)

        await watcher.subscribe(">", cb=note)
        await settle(watcher)
        for peer, messages in attempts.items():
            async with raw(site, peer) as nc:
                for reply in forged:
                    for subject, message in messages:
                        await nc.publish(subject, encode(message), reply=reply)
                await settle(nc)
        # These pass through the same actors after the forgeries, and their answers show that the watcher sees answers.
        async with raw(site, MAIL) as nc:
            await ask(nc, subjects.work("mail"), Beat(instance="honest"))
        async with raw(site, RIVAL) as nc:
            await ask(nc, subjects.call("rival"), call_request("unheard_of", key="honest"))
            await ask(nc, subjects.request(RIVAL), Wait(call_id=parked.call_id, until="accepted"))
        await until(lambda: any(each.subject.startswith(RIVAL.inbox) and b"awaiting" in each.data for each in seen))
        answers = (b"CallResult", b"Pending", b"Rejected", b"Welcome", b"Renewed", b"Done")
        starts = tuple(b'{"type":"%b"' % answer for answer in answers)
        assert [each.subject for each in seen if each.subject in forged and each.data.startswith(starts)] == []
        assert (await api("INFO"))["state"]["messages"] > 0
    await reaches(site.rival, parked, "awaiting-approval")
    assert "forged" not in [each.instance for each in (await site.ops.status()).workers]
    assert shop.started == []
