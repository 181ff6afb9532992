"""What the chaos test does to the processes and their connections. Each fault heals itself."""

import random
import time
from collections import Counter
from contextlib import contextmanager

import anyio

from tests.chaos import clock
from tests.kit import until

# How often each is in one round. The leader is an executor, and a front is a router with an authorizer.
# To wipe a node empties its disk, to unplug it cuts its power, and to misdate a process sets its clock wrong.
KINDS = {
    "kill worker": 3,
    "freeze worker": 2,
    "drain worker": 1,
    "kill leader": 2,
    "freeze leader": 2,
    "drain leader": 1,
    "kill executor": 1,
    "kill front": 1,
    "freeze front": 1,
    "kill node": 2,
    "freeze node": 1,
    "isolate node": 1,
    "kill every node": 1,
    "wipe node": 1,
    "unplug node": 1,
    "unplug every node": 1,
    "misdate leader": 1,
    "misdate front": 1,
    "misdate worker": 1,
    "reset connections": 1,
    "swallow traffic": 1,
    "delay traffic": 1,
}


def without_power_cuts(kinds):
    return {kind: count for kind, count in kinds.items() if not kind.startswith("unplug")}


def schedule(seed, count, kinds=KINDS):
    """Shuffled rounds, after one fault of each kind, so that even a short run has them all."""
    rng, plan, deck = random.Random(f"faults {seed}"), [], list(kinds)
    while len(plan) < count:
        plan += rng.sample(deck, len(deck))
        deck = list(Counter(kinds).elements())
    return plan[:count]


class Faults:
    """Faults overlap, but no target has two at once, and the nodes count as one target."""

    def __init__(self, cluster, groups, caller_proxy, longest):
        self.applied = Counter()
        self.problems = []
        self.wrong_clocks = []
        self._cluster = cluster
        self._groups = groups
        self._proxies = [caller_proxy, *(part.proxy for group in groups.values() for part in group)]
        self._longest = longest
        self._busy = set()

    async def apply(self, kind, rng, *, task_status):
        verb, _, noun = kind.partition(" ")
        seconds = rng.uniform(0.05, 1) * self._longest
        if noun in ("connections", "traffic"):
            target = await self._choose(self._proxies, rng)
        elif noun == "leader":
            target = await until(self._idle_leader, "an executor to lead")
        elif noun in self._groups:
            target = await self._choose(self._groups[noun], rng)
        else:
            target = await self._choose(["nodes"], rng)
        with self._taken(target):
            if target == "nodes":
                target = await self._nodes_to_hit(noun, rng)
            self.applied[kind] += 1
            task_status.started(target[0].name if noun == "node" else getattr(target, "name", ""))
            if isinstance(target, list):
                await self._hit_nodes(verb, target, seconds)
            elif target in self._proxies:
                await self._hit_proxy(verb, target, seconds, rng)
            elif verb == "misdate":
                # Forward first, which is the harder way.
                await self._misdate(target, clock.JUMP if self.applied[kind] % 2 else -clock.JUMP, seconds)
            else:
                await self._hit_part(verb, target, seconds)

    async def _idle_leader(self):
        leader = await self._cluster.leading_executor()
        return None if leader in self._busy else leader

    async def _choose(self, targets, rng):
        return rng.choice(await until(lambda: [each for each in targets if each not in self._busy], "a fault to heal"))

    @contextmanager
    def _taken(self, target):
        self._busy.add(target)
        yield
        self._busy.remove(target)

    async def _nodes_to_hit(self, noun, rng):
        nodes = self._cluster.nodes
        if noun == "every node":
            return nodes
        leader = await until(self._cluster.leading_node, "the journal to have a leader")
        return [leader if rng.random() < 0.4 else rng.choice([node for node in nodes if node is not leader] or nodes)]

    async def _hit_nodes(self, verb, nodes, seconds):
        for node in nodes:
            if not node.running:
                self.problems.append(f"{node.name} ended by itself.")
                await node.restart()
        if verb == "unplug":
            # Or the last ones would have a moment to take over from the first.
            for node in nodes:
                node.freeze()
        for node in nodes:
            getattr(node, verb)()
        # A silent node is replaced as leader only after 4 to 9 s.
        await anyio.sleep(seconds * 3 if verb in ("freeze", "isolate") else seconds / 2)
        for node in nodes:
            if verb == "freeze":
                node.thaw()
            elif verb == "isolate":
                node.rejoin()
            else:
                await node.restart()
        if verb == "wipe":
            # No cluster outlasts the loss of a second disk before the first is filled again.
            await until(self._cluster.is_replicated, f"{nodes[0].name} to catch up")

    async def _misdate(self, part, offset, seconds):
        began = time.time()
        clock.set_offset(part.clock, offset)
        await anyio.sleep(seconds * 2)
        clock.set_offset(part.clock, 0)
        if part in self._groups["executor"]:
            # A clock that was behind jumps ahead as it is put right.
            self.wrong_clocks.append((began, time.time() + self._longest))

    async def _hit_proxy(self, verb, proxy, seconds, rng):
        if verb != "reset":
            requests, answers = rng.choice([(True, True), (True, False), (False, True)])
            proxy.hold(requests=requests, answers=answers)
            await anyio.sleep(seconds)
        proxy.release() if verb == "delay" else proxy.cut()

    async def _hit_part(self, verb, part, seconds):
        if not part.running:
            self.problems.append(f"{part.name} ended by itself.")
            part.kill()
            await part.restart()
        if verb == "freeze":
            part.freeze()
            await anyio.sleep(seconds)
            part.thaw()
            return
        if verb == "kill":
            part.kill()
        elif status := await part.terminate():
            self.problems.append(f"{part.name} ended with status {status} after SIGTERM.")
        await anyio.sleep(seconds / 4)
        await part.restart()
