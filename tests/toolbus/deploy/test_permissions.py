import nats.errors
import pytest

from tests.deployments import add_app, add_bridge, add_operator, add_worker
from tests.toolbus.deploy.plain_nats import allowed, checked, connect, settle
from toolbus.deploy import users
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.process import NatsProcess
from toolbus_actors.runtime.servers import server_reports
from toolbus_contracts import subjects

pytestmark = pytest.mark.anyio

PEERS = {"web", "admin", "ops", "shop", "audit", "anything", "gate", "idle", "bot"}
# Each subject, and the only peers that may use it.
PUBLISH = {
    "toolbus.app.web.call": {"web", "gate"},
    "toolbus.app.web.request": {"web", "gate"},
    "toolbus.app.web2.call": set(),
    "toolbus.app.*.call": set(),
    "toolbus.app.admin.call": {"admin"},
    "toolbus.app.ops.call": {"ops"},
    "toolbus.approver.web.request": set(),
    "toolbus.approver.admin.request": {"admin"},
    "toolbus.approver.bot@web.request": {"bot"},
    "toolbus.approver.bot@admin.request": set(),
    "toolbus.operator.ops.request": {"ops"},
    "toolbus.operator.admin.request": set(),
    "toolbus.worker.shop.work": {"shop"},
    "toolbus.worker.gate.work": {"gate"},
    "toolbus.worker.idle.work": {"idle"},
    "toolbus.worker.shop.register.refund": {"shop"},
    "toolbus.worker.shop.register.send_mail": set(),
    "toolbus.worker.shop.register.*": set(),
    "toolbus.worker.audit.register.refund": set(),
    "toolbus.worker.idle.register.refund": set(),
    "toolbus.worker.anything.register.refund": {"anything"},
    "toolbus.worker.gate.register.show_map": {"gate"},
    "toolbus.worker.gate.register.refund": set(),
    "toolbus.worker.shop.listen.refund": {"shop"},
    "toolbus.worker.shop.listen.send_mail": {"shop"},
    "toolbus.worker.shop.listen.show_map": set(),
    "toolbus.worker.shop.listen.@all": set(),
    "toolbus.worker.audit.listen.@all": {"audit"},
    subjects.child_call("shop", "ship"): {"shop"},
    subjects.child_call("shop", "send_mail"): set(),
    subjects.child_call("shop", "*"): set(),
    subjects.child_call("audit", "ship"): {"audit"},
    subjects.child_call("anything", "ship"): set(),
    "toolbus.inbox.app.web.x": set(),
    "toolbus.inbox.worker.shop.orders.x": set(),
    "toolbus.events.web.refund.call.succeeded": set(),
    subjects.ACCEPT: set(),
    subjects.JOURNAL: set(),
    "_INBOX.x": set(),
    "$JS.API.INFO": set(),
    "$JS.ACK.journal.x.1.1.1.1.1": set(),
    "$SYS.REQ.USER.INFO": set(),
    "$SYS.REQ.ACCOUNT.PING.CONNZ": set(),
    "$SYS.REQ.SERVER.PING.VARZ": set(),
}
HEAR_ALL_EVENTS = {"ops", "audit", "anything"}
SUBSCRIBE = {
    "toolbus.inbox.app.web.x.*": {"web", "gate"},
    "toolbus.inbox.app.ops.>": {"ops"},
    "toolbus.inbox.app.*.>": set(),
    "toolbus.inbox.approver.web.>": set(),
    "toolbus.inbox.approver.admin.>": {"admin"},
    "toolbus.inbox.approver.bot@web.>": {"bot"},
    "toolbus.inbox.operator.ops.>": {"ops"},
    "toolbus.inbox.worker.shop.orders.x": {"shop"},
    "toolbus.inbox.worker.gate.presence": {"gate"},
    "toolbus.inbox.worker.>": set(),
    "toolbus.inbox.core.core.>": set(),
    "toolbus.events.web.>": {"web", "gate", "ops"},
    "toolbus.events.admin.other.call.failed": {"admin"} | HEAR_ALL_EVENTS,
    "toolbus.events.*.refund.>": {"shop"} | HEAR_ALL_EVENTS,
    "toolbus.events.*.send_mail.>": {"shop"} | HEAR_ALL_EVENTS,
    "toolbus.events.*.*.>": HEAR_ALL_EVENTS,
    "toolbus.events.>": {"ops"},
    "toolbus.app.web.call": set(),
    "toolbus.worker.shop.work": set(),
    "toolbus.core.>": set(),
    "_INBOX.>": set(),
    "$JS.>": set(),
    ">": set(),
}


@pytest.fixture(scope="module")
def deployment(binary, tmp_path_factory):
    deployment = Deployment.create(tmp_path_factory.mktemp("roles"))
    add_app(deployment, "web")
    add_app(deployment, "admin", approver=True)
    deployment.change_users(add=[users.approver("bot", "web")])
    add_operator(deployment, "ops")
    add_worker(deployment, "shop", tools=["refund"], events=["send_mail"], calls=["ship"])
    add_worker(deployment, "audit", events=["*"], calls=["*"])
    add_worker(deployment, "anything", tools=["*"])
    add_worker(deployment, "idle")
    add_bridge(deployment, "gate", tools=["show_map"], app="web")
    with NatsProcess(binary, deployment.config_paths[0], deployment.folder / "log"):
        yield deployment


@pytest.mark.parametrize("name", sorted(PEERS))
async def test_a_peer_may_use_its_own_subjects_and_no_others(deployment, name):
    async with connect(deployment.credentials(name)) as nc:
        for action, table in (("publish", PUBLISH), ("subscribe", SUBSCRIBE)):
            may_use = {subject for subject in table if await allowed(nc, action, subject)}
            assert may_use == {subject for subject, peers in table.items() if name in peers}


async def test_a_forged_reply_address_makes_the_server_publish_nothing(deployment):
    async with connect(deployment.credentials("core")) as core:
        js = core.jetstream()
        await js.add_stream(name="journal", subjects=[subjects.JOURNAL])
        heard = await core.subscribe(subjects.ACCEPT)
        await settle(core)
        for name in PEERS:
            async with connect(deployment.credentials(name)) as nc:
                for subject in PUBLISH:
                    for reply in (subjects.JOURNAL, subjects.ACCEPT, "$JS.API.STREAM.DELETE.journal"):
                        await nc.publish(subject, reply=reply)
                await settle(nc)
        # The same request from a user with JetStream rights does land, so this test can see one that does.
        await core.publish("$JS.API.INFO", reply=subjects.ACCEPT)
        assert b"account_info_response" in (await heard.next_msg(timeout=20)).data
        assert (await js.publish(subjects.JOURNAL, b"first")).seq == 1
        assert heard.pending_msgs == 0


async def test_a_message_from_the_core_lends_no_right_to_answer_it(deployment):
    async with connect(deployment.credentials("core")) as core, connect(deployment.credentials("shop")) as worker:
        orders = await worker.subscribe(subjects.orders("shop", "x"))
        await settle(worker)
        await core.publish(orders.subject, reply=subjects.COMMAND)
        assert not await allowed(worker, "publish", (await orders.next_msg(timeout=20)).reply)


async def test_the_system_user_reads_server_reports_and_cannot_reach_the_bus(deployment):
    async with connect(deployment.credentials("core")) as core, connect(deployment.credentials("system")) as system:
        await core.subscribe(subjects.COMMAND)
        await settle(core)
        assert [
            report["server_name"] for report in await checked(server_reports, deployment.credentials("system"))
        ] == ["node1"]
        assert b"store_dir" in (await system.request("$SYS.REQ.SERVER.PING.JSZ", timeout=20)).data
        with pytest.raises(nats.errors.NoRespondersError):
            await system.request(subjects.COMMAND, timeout=20)


@pytest.mark.parametrize("login", [{}, {"user": "core", "password": "wrong"}])
@pytest.mark.logs_error("Authorization Violation")
async def test_nobody_connects_without_a_password(deployment, login):
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await nats.connect(deployment.urls, allow_reconnect=False, **login)
