"""What the artifact store needs to know about calls: whose a run is, and which artifacts must stay."""

import sqlite3

from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.queries import Queries
from toolbus_contracts.core import Named, RunOwner, WhichNamed, WhoRuns
from toolbus_contracts.errors import Forbidden
from toolbus_contracts.lifecycle.records import Pruned

_NAMED = (
    "SELECT 1 FROM named CROSS JOIN calls ON calls.position = named.call"
    " WHERE artifact = ? AND app = ? AND principal = ? AND (done_at IS NULL OR done_at >= ? OR position >= ?)"
)


async def answer(ledger: Ledger, index_queries: Queries, question: WhoRuns | WhichNamed) -> RunOwner | Named:
    if isinstance(question, WhichNamed):
        return await index_queries.run(_named, question)
    call = ledger.find(question.run.partition(".")[0])
    # A run that is `unknown` may still bring a late result.
    live = call is not None and (call.held or call.state == "unknown") and call.run == question.run
    if not (call and live and call.started and call.started.worker == question.worker):
        raise Forbidden("This worker is not running that call.")
    return RunOwner(app=call.accepted.app, principal=call.accepted.principal)


def _named(db: sqlite3.Connection, pruned: Pruned, question: WhichNamed) -> Named:
    kept = (pruned.before, pruned.position)
    return Named(ids=[each[0] for each in question.artifacts if db.execute(_NAMED, (*each, *kept)).fetchone()])
