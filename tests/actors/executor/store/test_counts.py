"""A count against a plain list of all that was taken, with its memos as the only thing that lasts."""

import random
import tracemalloc
from decimal import Decimal

import pytest

from toolbus_actors.executor.store.counts import Counts

KEY = ("cap", "shop", "ann")
WINDOW = 1000
DAY = 86_400


class Memos(dict):
    """As much of a ledger as a count uses."""

    age = 0.0
    recall = dict.get

    def save(self, counts):
        self.update({memo.key: memo for memo in counts.take_memos(self.age)})


def take(counts, ledger, now, amount):
    count = counts.hold(KEY)
    count.take(ledger, WINDOW, now, now, Decimal(amount))
    counts.changed.add(count)
    counts.release(count)
    ledger.save(counts)


@pytest.mark.parametrize("seed", range(5))
def test_an_amount_counts_for_its_whole_window_and_at_most_a_thousandth_longer(seed):
    chance, ledger, counts, taken, now = random.Random(seed), Memos(), Counts(), {}, 1e9
    for _ in range(600):
        now += chance.choice([0.25, 0.25, 0.5, 3, 40] * 10 + [900])
        ledger.age = now - 1e9
        if chance.random() < 0.1:
            counts = Counts()
        count = counts.hold(KEY)
        if taken and chance.random() < 0.3:
            at = chance.choice(list(taken)[-30:])
            count.correct(ledger, WINDOW, now, at, -taken.pop(at))
            counts.changed.add(count)
        else:
            taken[now] = Decimal(chance.randrange(1000)) / 100
            take(counts, ledger, now, taken[now])
        least, most = (sum(each for at, each in taken.items() if at > now - WINDOW * by) for by in (1, 1.001))
        assert least <= count.used(ledger, WINDOW, now) <= most
        assert count.wait_for(Decimal("0.01"), WINDOW, now) <= WINDOW
        counts.release(count)
        ledger.save(counts)
    assert max(len(memo.value) for memo in ledger.values()) < 300


def test_a_clock_that_ran_ahead_loses_no_amount_and_makes_none_count_for_long():
    ledger, now = Memos(), 1e9
    for number in range(10):
        take(Counts(), ledger, now + 5 * number, 1)
    take(Counts(), ledger, now + 30 * DAY, 100)
    assert Counts().hold(KEY).used(ledger, WINDOW, now + 60) == 110
    ledger.age = WINDOW + 100
    assert Counts().hold(KEY).used(ledger, WINDOW, now + ledger.age) == 0


def test_memory_does_not_grow_with_the_number_of_per_values(monkeypatch):
    monkeypatch.setattr("toolbus_actors.executor.store.counts._KEPT_WEIGHT", 500)
    counts, ledger, sizes = Counts(), Memos(), []
    tracemalloc.start()
    for number in range(6000):
        count = counts.hold(("cap", "shop", str(number)))
        count.take(ledger, WINDOW, 1e9, 1e9, Decimal(1))
        counts.changed.add(count)
        counts.release(count)
        assert counts.take_memos(0)
        if number in (999, 5999):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 5000 * 10
