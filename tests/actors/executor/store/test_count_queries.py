import random
import sqlite3
import time
from contextlib import closing
from decimal import Decimal

from tests.actors.executor.store.test_counts import WINDOW, Memos
from toolbus_actors.executor.store.count_queries import fullest
from toolbus_actors.executor.store.counts import Counts, id_of, prefix_of


def test_the_fullest_counts_are_found_even_if_others_were_fuller_when_they_were_written():
    chance, ledger, counts, now, live = random.Random(1), Memos(), Counts(), time.time(), {}
    for number in range(200):
        count = counts.get(key := ("cap", "shop", str(number)))
        live[id_of(key)] = 0
        for at in sorted(now - WINDOW * chance.choice([0.1, 0.3, 0.5, 0.9, 1.02, 1.05, 1.09]) - n for n in range(9)):
            count.take(ledger, WINDOW, at, at, amount := Decimal(chance.randrange(10**9)))
            live[id_of(key)] += amount * (at > now - WINDOW)
        counts.changed.add(count)
    ledger.save(counts)
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE memos (key BLOB PRIMARY KEY, until REAL, value BLOB)")
        db.executemany("INSERT INTO memos VALUES (?,?,?)", [(m.key, m.until, bytes(m.value)) for m in ledger.values()])
        assert fullest(db, prefix_of("cap"), WINDOW, now, 0, 10) == sorted(live, key=live.get, reverse=True)[:10]
        assert fullest(db, prefix_of("cap", "other"), WINDOW, now, 0, 10) == []
