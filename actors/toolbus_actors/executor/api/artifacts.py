"""What the artifact store needs to know about calls: whose a run is, and which artifacts must stay."""

from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.queries import Queries, named_artifacts
from toolbus_contracts.core import Named, RunOwner, WhichNamed, WhoRuns
from toolbus_contracts.errors import Forbidden


async def answer(ledger: Ledger, index_queries: Queries, question: WhoRuns | WhichNamed) -> RunOwner | Named:
    if isinstance(question, WhichNamed):
        return await index_queries.run(named_artifacts, question)
    call = ledger.find(question.run.partition(".")[0])
    # A run that is `unknown` may still bring a late result.
    live = call is not None and (call.held or call.state == "unknown") and call.run == question.run
    if not (call and live and call.started and call.started.worker == question.worker):
        raise Forbidden("This worker is not running that call.")
    return RunOwner(app=call.accepted.app, principal=call.accepted.principal)
