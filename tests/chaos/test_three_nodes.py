import shutil

import anyio
from anyio.to_thread import run_sync

from tests.chaos.load import flawless_load
from tests.kit import until
from tests.toolbus.cli.processes import Shell


async def test_nothing_is_lost_with_the_leading_node_and_its_disk(open_shop):
    shop = await open_shop(nodes=3)
    cluster = shop.cluster
    done, parked = await shop.call("charge", "done"), await shop.call("erase", "parked")
    assert (await until(lambda: cluster.jetstream("INFO")))["config"]["num_replicas"] == 3
    async with flawless_load(shop):
        node = await until(cluster.leading_node)
        node.wipe()

    shop.cores[0].kill()
    shutil.rmtree(shop.cores[0].env["TOOLBUS_DIR"])
    await shop.cores[0].restart()
    again = await shop.call("charge", "done")
    assert (again.replayed, again.output) == (True, done.output)
    await shop.operator.approve(parked.call_id, by="dana")
    assert (await shop.operator.wait(parked.call_id)).ok


async def test_a_node_with_an_empty_disk_does_not_vote_a_stale_one_into_the_lead(open_shop):
    shop = await open_shop(nodes=3)
    cluster = shop.cluster
    await until(cluster.is_replicated)
    a = await until(cluster.leading_node)
    group = (await until(lambda: cluster.jetstream("INFO")))["cluster"]["raft_group"]
    b, c = [node for node in cluster.nodes if node is not a]
    c.kill()
    first = await shop.call("charge", "once")
    b.wipe()
    a.kill()
    # The executor's index must not be what saves the day.
    shop.cores[0].kill()
    shutil.rmtree(shop.cores[0].env["TOOLBUS_DIR"])
    term = c.term(group)
    await b.restart()
    await c.restart()

    async def has_won_or_keeps_losing():
        return await cluster.leading_node() or c.term(group) >= term + 3

    await until(has_won_or_keeps_losing)
    await a.restart()
    await shop.cores[0].restart()
    again = await shop.call("charge", "once")
    assert (again.replayed, again.output) == (True, first.output)
    assert len(cluster.starts("once")) == 1


async def test_a_cluster_that_lost_a_confirmed_write_stops_until_an_operator_has_it_put_back(open_shop):
    shop = await open_shop(nodes=3)
    cluster = shop.cluster

    async def with_nodes_down(change):
        for node in cluster.nodes:
            node.kill()
        for node in cluster.nodes:
            change(node.store, node.store.with_name("copy"))
            await node.restart()

    def go_back(store, copy):
        shutil.rmtree(store)
        copy.rename(store)

    await with_nodes_down(shutil.copytree)
    first = await shop.call("charge", "once")
    await with_nodes_down(go_back)
    await until(cluster.is_halted)
    again = []

    async def send_again():
        again.append(await shop.call("charge", "once"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send_again)
        shell = Shell(cluster.folder, TOOLBUS_CREDS=str(cluster.deployment.credentials_path("core")))
        assert "toolbus recover" in (await run_sync(lambda: shell.run("doctor", code=1))).stdout
        assert again == []
        await run_sync(shell.run, "recover")
    assert (again[0].replayed, again[0].output) == (True, first.output)
    assert len(cluster.starts("once")) == 1


async def test_a_cancelled_call_does_not_run_when_it_is_sent_again_to_a_standby_that_is_behind(open_shop):
    shop = await open_shop(nodes=3, cores=[("router", "authorizer"), ("executor",), ("executor",)])
    cluster = shop.cluster
    await shop.submit("charge", "ahead", gate="go")
    queued = await shop.submit("charge", "queued")
    await cluster.started("ahead")
    leader = await until(cluster.leading_executor)
    standby = next(core for core in shop.cores[1:] if core is not leader)

    standby.freeze()
    assert (await shop.operator.cancel(queued.call_id)).error.ran == "no"
    leader.kill()
    cluster.open_gate("go")
    standby.thaw()
    assert (await shop.call("charge", "queued")).state == "cancelled"
    assert (await shop.call("charge", "behind")).ok
    assert cluster.starts("queued") == []


async def test_callers_actors_and_workers_leave_a_node_that_is_cut_off_from_the_others(open_shop):
    shop = await open_shop(nodes=3, lease=30)
    cluster = shop.cluster
    node = await until(cluster.leading_node)
    pending = await shop.submit("charge", "a", gate="go")
    await cluster.started("a")
    caller = await cluster.proxy()
    session = (await cluster.connect("store", ",".join(caller.urls))).session(
        "chat", principal="user", tools=["charge"]
    )
    for proxy in (caller, *(part.proxy for part in cluster.parts)):
        await proxy.steer_to(cluster.deployment.plan.nodes[cluster.nodes.index(node)].port)

    node.isolate()
    cluster.open_gate("go")
    assert (await session.call("charge", {"ticket": "b"})).ok
    assert (await session.wait(pending.call_id)).ok
    assert len(cluster.starts("a")) == len(cluster.starts("b")) == 1


async def test_a_leader_whose_node_is_cut_off_denies_no_call_and_accepts_none_until_it_is_back(open_shop):
    shop = await open_shop(nodes=3, cores=[("executor",)], failover_after=0.5)
    cluster, old = shop.cluster, shop.cores[0]
    # A node that leads both the cluster and the journal is the slowest to notice that it is alone.
    while "Self is new JetStream" not in (node := await until(cluster.leading_node)).log.read_text():
        await cluster.jetstream("LEADER.STEPDOWN")
    urls = cluster.deployment.urls
    minority = urls.pop(cluster.nodes.index(node))
    old.kill()
    old.env["TOOLBUS_URL"] = minority
    await old.restart()
    await (await cluster.add_core(TOOLBUS_URL=",".join(urls))).ready()
    inside, outside = [
        (await cluster.connect("store", url)).session("chat", principal="user", tools=["charge", "erase"])
        for url in (minority, urls[0])
    ]

    node.isolate()
    front = await cluster.add_core("router", "authorizer", TOOLBUS_URL=minority)
    parked = await outside.submit("erase", {"ticket": "a"})
    await front.ready()
    answers = {}

    async def ask(name, function, *args):
        answers[name] = await function(*args)

    async with cluster.overhear("toolbus.*.store.*", minority) as heard, anyio.create_task_group() as tasks:
        # A request is sent again only after it has gone unanswered.
        tasks.start_soon(ask, "wait", inside.wait, parked.call_id, 0)
        await until(lambda: answers or heard["toolbus.approver.store.request"] > 1)
        tasks.start_soon(ask, "call", inside.call, "charge", {"ticket": "b"})
        await until(lambda: answers or heard["toolbus.app.store.call"] > 1)
        assert answers == {}
        assert cluster.starts("b") == []
        node.rejoin()
    assert (answers["wait"].state, answers["call"].state) == ("awaiting-approval", "succeeded")
    assert len(cluster.starts("b")) == 1
