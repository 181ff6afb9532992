import shutil

import anyio

from tests.chaos.cluster import until
from tests.chaos.load import flawless_load


async def test_nothing_is_lost_with_the_leading_node_and_its_disk(open_shop):
    shop = await open_shop(nodes=3)
    cluster = shop.cluster
    done, parked = await shop.call("charge", "done"), await shop.call("erase", "parked")
    assert (await until(lambda: cluster.jetstream("INFO")))["config"]["num_replicas"] == 3
    async with flawless_load(shop):
        node = await until(cluster.leading_node)
        node.kill()
        shutil.rmtree(node.config.with_name("store"))

    shop.cores[0].kill()
    shutil.rmtree(shop.cores[0].env["TOOLBUS_DIR"])
    await shop.cores[0].restart()
    again = await shop.call("charge", "done")
    assert (again.replayed, again.output) == (True, done.output)
    await shop.operator.approve(parked.call_id, by="dana")
    assert (await shop.operator.wait(parked.call_id)).ok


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


async def test_without_a_majority_of_nodes_nothing_is_accepted_or_run_and_then_all_goes_on(open_shop):
    shop = await open_shop(nodes=3, cores=[], workers=0)
    cluster = shop.cluster
    await (await cluster.add_core()).ready()
    survivor = await until(cluster.leading_node)
    index = cluster.nodes.index(survivor)
    url = cluster.deployment.urls[index]
    # All on the one node that stays up, so that only the missing copies can hold the call back.
    assert await cluster.parts[0].terminate() == 0
    await cluster.add_core(TOOLBUS_URL=url)
    await cluster.add_worker(TOOLBUS_URL=url)
    await cluster.ready()
    session = (await cluster.connect("store", url)).session("chat", principal="user", tools=["charge"])
    assert (await session.call("charge", {"ticket": "before"})).ok

    others = [node for node in cluster.nodes if node is not survivor]
    for node in others:
        node.freeze()
    answers = []

    async def submit():
        answers.append(await session.submit("charge", {"ticket": "a"}))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(submit)
        await anyio.sleep(1.5)
        assert answers == cluster.starts("a") == []
        for node in others:
            node.thaw()
    assert (await session.wait(answers[0].call_id)).ok
    assert len(cluster.starts("a")) == 1
