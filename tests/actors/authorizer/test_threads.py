"""A plain policy function's threads are shared out."""

import threading

import toolbus
from tests.kit import together
from tests.promises.harness import Shop


async def test_a_principal_whose_questions_hang_leaves_threads_for_others():
    shop, release, hanging = Shop(), threading.Event(), []

    def policy(request):
        if request.principal == "eve":
            hanging.append(request)
            release.wait(60)
        return "allow"

    async with toolbus.local(shop.worker(), policy=policy, policy_timeout=1) as bus:
        try:
            eve = shop.session(bus, principal="eve")
            for _ in range(2):
                refused = await together(*(eve.call("read", {"name": "eve"}) for _ in range(40)))
                assert {each.error.code for each in refused} == {"policy-error"}
            assert len(hanging) == 32
            assert (await shop.session(bus).call("read", {"name": "ann"})).ok
        finally:
            release.set()
