"""The order in which queued calls start, with and without limits that make them wait."""

import itertools
import random
from collections import Counter

import pytest
from msgspec import Raw

from toolbus_actors.executor.calls.queues import QueueKey, Queues
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.lifecycle.records import Accepted
from toolbus_contracts.limits import Share

SHARED = Share(limit="api", needs_place=True)
_numbers = itertools.count(1)


def spend(amount):
    return Share(limit="api", amount=amount, waits=True)


def own(principal):
    return Share(limit="each", per=principal, needs_place=True)


class Bench:
    """Queues, with `places` for each count of each limit."""

    def __init__(self, **places):
        self.queues, self.places, self.running, self.looks = Queues(), places, Counter(), 0
        self.queues.full_count = self.full_count

    def full_count(self, call):
        self.looks += 1
        over = (key for key, amount in self.keys(call).items() if self.running[key] + amount > self.places[key[0]])
        return next(over, None)

    def keys(self, call):
        return {share.count_key(call.accepted.app): share.amount for share in call.shares}

    def key(self, call):
        return QueueKey(call.accepted.tool)

    def add(self, principal, *shares, app="shop", tool="pay", group=None):
        texts = dict.fromkeys(["call_id", "session", "key", "request_id", "fingerprint", "version"], "")
        numbers = dict.fromkeys(["at", "timeout", "start_within", "max_output_bytes"], 0)
        rest = {"input": Raw(b"{}"), "effect": "write", "repeatable": False, "group": group}
        accepted = Accepted(app=app, principal=principal, tool=tool, **texts, **numbers, **rest)
        call = LedgerCall(accepted, next(_numbers), shares=shares)
        self.queues.add(call, self.key(call), "last")
        return call

    def start(self, tools=None):
        for key in list(self.queues.ready):
            if (tools is None or key.tool in tools) and (call := self.queues.next_in(key)):
                self.running.update(self.keys(call))
                self.queues.remove(call, key, had_turn=True)
                return call
        return None

    def end(self, call):
        self.running.subtract(self.keys(call))
        for key in self.keys(call):
            self.queues.reopen(key)

    def one_by_one(self, count):
        order = []
        for _ in range(count):
            order.append(self.start())
            if self.places:
                assert self.start() is None
            self.end(order[-1])
        return order


def test_apps_take_turns_and_within_an_app_its_principals_do():
    bench = Bench()
    for app, principal in [("big", "a"), ("big", "b"), ("big", "c"), ("small", "z")]:
        for _ in range(4):
            bench.add(principal, app=app)
    assert "".join(call.accepted.principal for call in bench.one_by_one(10)) == "azbzczazbc"


def test_principals_of_one_group_share_its_turn_and_keep_their_order():
    bench = Bench()
    for principal, group in ["a1", "b1", "c1", "y2", "z2"]:
        bench.add(principal, group=group)
    assert "".join(call.accepted.principal for call in bench.one_by_one(5)) == "aybzc"


@pytest.mark.parametrize("limits", [(), ("api",), ("api", "each")], ids=str)
def test_behind_10_000_calls_a_newcomer_starts_within_two_turns(limits):
    bench = Bench(**dict.fromkeys(limits, 1))
    for _ in range(10_000):
        bench.add("flood", *(SHARED, own("flood"))[: len(limits)])
    bench.one_by_one(3)
    newcomer = bench.add("new", *(SHARED, own("new"))[: len(limits)])
    assert newcomer in bench.one_by_one(2)
    assert bench.looks < 30


def test_tools_take_turns_at_a_count_and_one_without_a_worker_holds_up_no_other():
    bench = Bench(api=1)
    for tool in ["pay"] * 4 + ["refund"] * 4:
        bench.add("ann", SHARED, tool=tool)
    assert [call.accepted.tool for call in bench.one_by_one(4)] == ["pay", "refund"] * 2
    for _ in range(2):
        bench.end(bench.start(["refund"]))


@pytest.mark.parametrize("seed", range(20))
def test_a_large_amount_gets_its_room_however_many_small_ones_keep_coming_for_other_tools(seed):
    chance, bench = random.Random(seed), Bench(api=10)
    running, large = [], None
    for turn in range(60):
        if turn == 20:
            large = bench.add("big", spend(9), tool="pay")
        for _ in range(2):
            principal = chance.choice("abc")
            bench.add(principal, spend(chance.randint(1, 2)), tool=chance.choice(["tip", "fee"]))
        while bench.queues.ready:
            running += filter(None, [bench.start()])
        if large in running:
            break
        if running and turn > 5:
            bench.end(running.pop(0))
    assert large in running
    # Nor is any of those left behind, whether it ends or is cancelled.
    cancelled = bench.add("big", spend(9), tool="pay")
    assert bench.start(["pay"]) is None
    bench.queues.remove(cancelled, bench.key(cancelled), had_turn=False)
    while running:
        bench.end(running.pop())
        while bench.queues.ready:
            running += filter(None, [bench.start()])
    assert not any(value for value in vars(bench.queues).values() if not callable(value))


@pytest.mark.parametrize("seed", range(20))
def test_no_call_that_has_room_is_ever_left_waiting(seed):
    chance, bench = random.Random(seed), Bench(api=3, each=1)
    queued, running = [], []
    for _ in range(400):
        move = chance.random()
        if move < 0.5:
            principal = chance.choice("abcde")
            shares = [share for share in (SHARED, own(principal)) if chance.random() < 0.8]
            queued.append(bench.add(principal, *shares, app=chance.choice("xy"), tool=chance.choice("pq")))
        elif move < 0.8 and running:
            bench.end(running.pop(chance.randrange(len(running))))
        elif queued:
            call = chance.choice(queued)
            bench.queues.remove(call, bench.key(call), had_turn=False)
            if move < 0.9:
                queued.remove(call)
            else:
                bench.queues.add(call, bench.key(call), chance.choice(["next", "first", "last"]))
        if chance.random() < 0.5:
            while bench.queues.ready:
                if call := bench.start():
                    queued.remove(call)
                    running.append(call)
            assert all(bench.full_count(call) for call in queued)
            assert all(count <= bench.places[key[0]] for key, count in bench.running.items())
    for call in queued:
        bench.queues.remove(call, bench.key(call), had_turn=False)
    assert not any(value for value in vars(bench.queues).values() if not callable(value))
