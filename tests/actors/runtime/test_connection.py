"""The protocol client against real servers, on both event loops. nats-py stands at the other end."""

import asyncio
import os
import signal
from contextlib import ExitStack, asynccontextmanager

import anyio
import anyio.abc
import pytest
from msgspec.structs import replace

from tests.deployments import add_app
from tests.kit import until
from tests.toolbus.deploy import plain_nats
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.process import NatsProcess
from toolbus.deploy.tls import generate_certificates
from toolbus_actors.runtime.link import open_link
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden
from toolbus_contracts.subjects import Peer


@pytest.fixture(params=[True, False], ids=["uvloop", "asyncio"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


def start(stack, deployment):
    servers = [NatsProcess(find_server(), path, path.with_name("log")) for path in deployment.config_paths]
    for server in servers:
        stack.callback(server.kill)
        server.start()
    return servers


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    with ExitStack() as stack:
        made = {tls: Deployment.create(tmp_path_factory.mktemp("nats"), tls=tls) for tls in (False, True)}
        for deployment in made.values():
            add_app(deployment, "Web")
            start(stack, deployment)
        yield made


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def core(deployments, request):
    return deployments[request.param].credentials("core")


@asynccontextmanager
async def hearing(link, subject):
    heard = []
    async with link.listen(subject, lambda *message: heard.append(message)):
        await link.settle()
        yield heard


async def test_another_client_gets_what_is_sent_and_is_understood(core):
    async with open_link(core, "test") as link, plain_nats.connect(core) as other:
        requests = await other.subscribe("café")
        await plain_nats.settle(other)
        with link.exchange() as exchange:
            exchange.send("café", b"\r\nPING\r\n", {"Name": "a: b"})
            request = await requests.next_msg(30)
            assert (request.data, request.headers) == (b"\r\nPING\r\n", {"Name": "a: b"})
            await other.publish(request.reply, b"answer", headers={"Other": "1"})
            assert await exchange.receive(30) == b"answer"


async def test_more_than_the_socket_holds_arrives_whole_and_in_order(core):
    bodies = [os.urandom(size) for size in [0, 1, 70_000, 1024 * 1024] * 8]
    async with open_link(core, "test") as link, hearing(link, "bulk") as heard:
        for body in bodies:
            link.connection.post("bulk", body)
            await anyio.lowlevel.checkpoint()
        await until(lambda: len(heard) == len(bodies))
    assert [body for _, _, body in heard] == bodies


async def test_what_is_sent_just_before_closing_arrives(core):
    async with open_link(core, "listener") as listener, hearing(listener, "last") as heard:
        async with open_link(core, "test") as link:
            link.connection.post("last", b"goodbye")
        assert await until(lambda: heard) == [("last", "", b"goodbye")]


async def test_a_handler_can_start_tasks_in_a_program_that_uses_plain_asyncio(deployments):
    async def program():
        started = asyncio.Event()

        async def start():
            started.set()

        async with (
            open_link(deployments[False].credentials("core"), "test") as link,
            anyio.create_task_group() as tasks,
            link.listen("start", lambda *_: tasks.start_soon(start)),
        ):
            link.connection.post("start", b"")
            await asyncio.wait_for(started.wait(), 30)

    await anyio.to_thread.run_sync(asyncio.run, program())


async def test_a_request_that_nobody_hears_is_known_at_once(core):
    async with open_link(core, "test") as link:
        async with hearing(link, "gone") as heard:
            pass
        with link.exchange() as exchange:
            exchange.send("gone", b"")
            assert await exchange.receive(60) is None
            assert exchange.unheard and not heard


async def test_a_forbidden_subject_fails_its_own_request_and_no_other(deployments):
    web = Peer("app", "Web")
    async with open_link(deployments[False].credentials("Web"), "test", [web]) as link:
        connection = link.connection
        with link.exchange(web) as allowed, link.exchange(web) as forbidden:
            allowed.send("toolbus.app.Web.call", b"")
            forbidden.send("toolbus.app.web.call", b"")
            with pytest.raises(Forbidden, match=r"toolbus\.app\.web\.call"):
                await forbidden.receive(60)
            assert await allowed.receive(0) is None
        await link.settle()
        assert connection.is_connected


@pytest.mark.logs_error("Dropped a message", "Failed to handle")
async def test_a_message_that_cannot_be_sent_or_handled_costs_only_itself(deployments, caplog):
    async with (
        open_link(deployments[False].credentials("core"), "test") as link,
        link.listen("broken", lambda *_: 1 / 0),
        hearing(link, "fine") as heard,
    ):
        post = link.connection.post
        post("fine", bytes(1024 * 1024), headers={"Headers": "count"})
        post("x" * 5000, b"")
        post("broken", b"")
        post("fine", b"after")
        assert await until(lambda: heard) == [("fine", "", b"after")]
    for said in ("max_payload", "not a valid one", "ZeroDivisionError"):
        assert said in caplog.text


async def test_a_mistake_in_the_credentials_is_named_without_waiting(deployments):
    plain, secure = deployments[False].credentials("core"), deployments[True].credentials("core")
    for credentials, cause in [
        (replace(plain, password="wrong"), "Authorization Violation"),
        (replace(secure, password="wrong"), "Authorization Violation"),
        (replace(plain, tls_ca=secure.tls_ca), "offers no TLS"),
        (replace(plain, urls=[plain.urls[0].replace("nats:", "tls:")]), "offers no TLS"),
        (replace(secure, tls_ca=generate_certificates([]).ca), "certificate verify failed"),
        (replace(secure, tls_ca=None, urls=[secure.urls[0].replace("tls:", "nats:")]), "certificate verify failed"),
        (replace(secure, tls_ca="no certificate"), "PEM"),
        (replace(plain, urls=["http://user:secret@127.0.0.1"]), r"at 127\.0\.0\.1 .*URL is invalid"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            async with open_link(credentials, "test"):
                pass


async def test_a_port_that_is_not_nats_is_named_and_gets_no_password(deployments):
    received = []

    async def greet(client):
        async with client:
            await client.send(b"220 mail ready\r\n")
            received.extend([data async for data in client])

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as server, anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, greet)
        url = f"127.0.0.1:{server.extra(anyio.abc.SocketAttribute.local_port)}"
        with pytest.raises(BusUnavailable, match="does not speak the NATS protocol"):
            async with open_link(replace(deployments[False].credentials("core"), urls=[url]), "test", patience=0):
                pass
        tasks.cancel_scope.cancel()
    assert not received


async def test_a_link_outlives_the_nodes_of_a_cluster_and_closes_though_its_server_is_frozen(tmp_path):
    deployment = Deployment.create(tmp_path, nodes=3, tls=True)
    with ExitStack() as stack:
        servers = start(stack, deployment)
        async with open_link(deployment.credentials("core"), "test") as link, hearing(link, "news") as heard:
            first = link.connection
            assert first.clustered
            for server in servers:
                server.kill()
            await until(lambda: not first.is_connected)
            await anyio.to_thread.run_sync(servers[1].start)
            await until(lambda: link.connection.post("news", b"") or heard, "a message")
            os.kill(servers[1].pid, signal.SIGSTOP)
            for _ in range(20):
                link.connection.post("news", bytes(1_000_000))
        assert not link.connected
