"""Flows that follow the manual's recipes for undo, each with a random plan of steps and branches."""

import asyncio
import itertools
import random
import uuid
from collections import defaultdict

import anyio

import toolbus

_TOOLS = ["do", "undo", "look", "order", "hurried", "undo_all"]
_READS = ["look", "step", "sleep", "wait", "signal"]
_BRANCHINGS = ["plain gather", "gather", "in turn", "asyncio group", "anyio group"]
UNDO_STYLES = ["in order", "at once", "by a flow"]


def plan(chance, numbers=None, depth=0):
    """A list of [kind, name, details]. Reads may share a name, and a write whose name ends in "!" is declined."""
    numbers, steps = numbers or itertools.count(), []
    kinds = ["write"] * 5 + _READS + ["race"] * 2 + (_BRANCHINGS + ["flow"] * 3) * (depth < 2)
    for kind in chance.choices(kinds, k=chance.randint(1, 4 if depth else 7)):
        name = f"n{next(numbers)}"
        if kind == "write":
            steps.append([kind, name + "!" * (chance.random() < 0.07), None])
        elif kind in _BRANCHINGS:
            steps.append([kind, name, [plan(chance, numbers, depth + 1) for _ in range(chance.randint(2, 3))]])
        elif kind == "flow":
            given = {"plan": plan(chance, numbers, depth + 1), "style": chance.choice(UNDO_STYLES)}
            steps.append([kind, chance.choice(["order", "hurried"]), given])
        elif kind == "race":
            steps.append([kind, name, chance.sample(_READS, 2)])
        else:
            steps.append([kind, chance.choice([name, "same"]), None])
    return steps


async def _fresh_value() -> str:
    await asyncio.sleep(random.random() / 10)
    return uuid.uuid4().hex[:3]


class _Declined(Exception):
    """The flow's own, which looks like a bug until it is caught."""


class _Order:
    def __init__(self, flow, id):
        self._flow, self._id = flow, id
        self.written = []

    async def follow(self, steps):
        # A write's name holds the latest value that was read, so a replay that gives another one is seen.
        value = ""
        for kind, name, details in steps:
            if kind == "write":
                result = await self._flow.call("do", {"id": self._id, "name": f"{value}.{name}"})
                if not result.ok and int(self._id) % 2:
                    raise _Declined
                result.unwrap()
                self.written.append(f"{value}.{name}")
            elif kind == "flow":
                written = (await self._flow.call(name, {"id": self._id, **details})).unwrap()
                self.written += written
            elif kind == "plain gather":
                await asyncio.gather(*map(self.follow, details))
            elif kind in ("gather", "in turn"):
                await self._gather(details, asyncio.Semaphore(1 if kind == "in turn" else len(details)))
            elif kind in _BRANCHINGS:
                await self._group(details, asyncio.TaskGroup() if kind == "asyncio group" else None)
            else:
                value = await (self._race(details, name) if kind == "race" else self._read(kind, name))

    async def _read(self, kind, name):
        if kind == "look":
            return (await self._flow.call("look", {"name": name})).unwrap()
        if kind == "step":
            return await self._flow.step(name, _fresh_value)
        if kind == "sleep":
            return str(await self._flow.sleep(0.1))
        try:
            return str(await self._flow.wait("go" if kind == "signal" else name, timeout=0.3))
        except TimeoutError:
            return "late"

    async def _race(self, kinds, name):
        tasks = [asyncio.create_task(self._read(kind, name)) for kind in kinds]
        for task in tasks:
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        return next(task for task in tasks if task in done).result()

    async def _gather(self, plans, places):
        async def branch(steps):
            async with places:
                await self.follow(steps)

        for error in await asyncio.gather(*map(branch, plans), return_exceptions=True):
            if error:
                raise error

    async def _group(self, plans, of_asyncio):
        async with of_asyncio or anyio.create_task_group() as group:
            for steps in plans:
                group.create_task(self.follow(steps)) if of_asyncio else group.start_soon(self.follow, steps)

    async def undo(self, style):
        inputs = [{"id": self._id, "name": name} for name in reversed(self.written)]
        if style == "at once":
            await asyncio.gather(*(self._flow.undo("undo", each) for each in inputs))
        elif style == "by a flow":
            await self._flow.undo("undo_all", {"inputs": inputs})
        else:
            await undo_all(inputs, self._flow)


async def order(id: str, plan: list, style: str, flow: toolbus.Flow) -> list[str]:
    """Follow the plan, or undo what it wrote."""
    work = _Order(flow, id)
    try:
        await work.follow(plan)
    except* (toolbus.CallFailed, toolbus.FlowCancelled, _Declined) as errors:
        await work.undo(style)
        if errors.subgroup(_Declined):
            raise toolbus.ToolError("No.", code="declined") from None
        raise
    return work.written


async def undo_all(inputs: list[dict[str, str]], flow: toolbus.Flow) -> None:
    """Undo writes one after another."""
    for each in inputs:
        await flow.undo("undo", each)


def flow_worker():
    worker = toolbus.Worker("flows")
    worker.flow(effect="write", tools=_TOOLS)(order)
    worker.flow(effect="write", tools=_TOOLS, name="hurried", timeout=1.5)(order)
    worker.flow(effect="write", tools=_TOOLS)(undo_all)
    return worker


class Effects:
    """The tools, and by each order's id the names of the writes that they did and undid."""

    def __init__(self):
        self.done, self.undone = defaultdict(list), defaultdict(list)
        self.worker = worker = toolbus.Worker("tools", concurrency=200)

        @worker.tool(effect="write", lane=None)
        async def do(id: str, name: str) -> None:
            """Write."""
            await _fresh_value()
            if name.endswith("!"):
                raise toolbus.ToolError("No.", code="declined")
            self.done[id].append(name)

        @worker.tool(effect="write", lane=None)
        async def undo(id: str, name: str) -> None:
            """Take a write back."""
            await _fresh_value()
            self.undone[id].append(name)

        @worker.tool(effect="read")
        async def look(name: str) -> str:
            """Give another value each time."""
            return await _fresh_value()
