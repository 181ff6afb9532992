import anyio
import anyio.abc
import pytest
from msgspec.structs import replace

from tests.chaos.cluster import open_cluster
from tests.kit import until
from toolbus.deploy.checks import server_problem
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import open_link, open_second_link
from toolbus_actors.runtime.servers import server_reports
from toolbus_contracts.errors import BusUnavailable


async def test_a_link_leaves_a_silent_server_for_another_and_subscribes_again(tmp_path):
    async with open_cluster(tmp_path) as cluster:
        proxies, heard = [await cluster.proxy(), await cluster.proxy()], []
        credentials = replace(cluster.deployment.credentials("core"), urls=[proxy.urls[0] for proxy in proxies])
        async with open_link(credentials, "test") as link, link.listen("news", lambda *message: heard.append(message)):
            await link.settle()
            used = next(proxy for proxy in proxies if proxy.connections)
            used.hold()
            await until(lambda: cluster.link.connection.post("news", b"") or heard, "a message")
            assert used.connections == 1


async def test_work_on_a_connection_that_is_lost_half_way_is_done_again(tmp_path):
    async with open_cluster(tmp_path) as cluster:
        proxy, tries = await cluster.proxy(), []

        async def check(link):
            tries.append(link.connection)
            if len(tries) == 1:
                proxy.cut()
            return await server_problem(link)

        async with open_link(replace(cluster.deployment.credentials("core"), urls=proxy.urls), "test") as link:
            assert await link.uninterrupted(check) is None
        assert len(tries) > 1


async def test_a_handshake_that_the_server_does_not_finish_is_no_connection():
    async def greet(client):
        async with client:
            await client.send(b'INFO {"max_payload": 1048576}\r\nPING\r\n')
            await anyio.sleep_forever()

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as server, anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, greet)
        url = f"nats://127.0.0.1:{server.extra(anyio.abc.SocketAttribute.local_port)}"
        with pytest.raises(BusUnavailable, match="did not finish the handshake"):
            async with open_link(Credentials(urls=[url], user="u", password="p"), "test", patience=0):
                pass
        tasks.cancel_scope.cancel()


async def test_a_second_link_follows_its_main_link_from_node_to_node(tmp_path):
    async with open_cluster(tmp_path) as cluster:
        proxies = [await cluster.proxy(), await cluster.proxy()]
        credentials = replace(cluster.deployment.credentials("core"), urls=[proxy.urls[0] for proxy in proxies])
        async with open_link(credentials, "main") as main, open_second_link(main, "second") as second:
            assert sorted(proxy.connections for proxy in proxies) == [0, 2]
            first = second.connection
            main.connection.abort()
            await until(lambda: second.connection is not first and second.connected)
            assert [proxy.connections for proxy in proxies] == [2, 2]
            assert await server_reports(second)
