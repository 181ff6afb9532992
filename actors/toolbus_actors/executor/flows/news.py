"""Sending a flow's log to its worker: each record as it is added, and pages for a replay."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts import subjects
from toolbus_contracts.calls import Progress
from toolbus_contracts.flows import ChildProgress, FlowNews, LogPage
from toolbus_contracts.lifecycle.flow_state import FlowState
from toolbus_contracts.lifecycle.records import LogRecord, StepEnded
from toolbus_contracts.lifecycle.results import result_of
from toolbus_contracts.steps import step_of
from toolbus_contracts.wire import in_batches

# A page is read on the event loop.
_PAGE_RECORDS = 400


class News:
    def __init__(self, term: Term, roster: Roster) -> None:
        self._ledger, self._writer, self._roster = term.ledger, term.writer, roster
        # By worker and copy.
        self._unsent: dict[tuple[str, str], list[LogPage | ChildProgress]] = {}

    def add(self, call: LedgerCall, position: int, record: LogRecord) -> None:
        """A suspended flow gets it too, since its worker may still have it in memory."""
        assert call.flow is not None
        records = [(position, self._with_result(record))]
        self._queue(call, LogPage(call_id=call.id, after=call.flow.before_head, head=position, records=records))

    def add_page(self, call: LedgerCall, flow: FlowState, after: int) -> None:
        records = next(in_batches(islice(self._log(call, after), _PAGE_RECORDS)), [])
        self._queue(call, LogPage(call_id=call.id, after=after, head=flow.head, records=records))
        self._writer.wake()

    def add_progress(self, child: LedgerCall, progress: Progress) -> None:
        parent = self._ledger.calls.get(child.accepted.parent or "")
        step = parent.flow.open.get(step_of(child.accepted.key)) if parent and parent.flow else None
        if parent and step and step.progress:
            self._queue(parent, ChildProgress(call_id=parent.id, step=step.step, progress=progress))
            self._writer.wake()

    def send(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for (worker, copy_id), items in unsent.items():
            for batch in in_batches(items) if len(items) > 1 else [items]:
                news = FlowNews(
                    pages=[each for each in batch if isinstance(each, LogPage)],
                    progress=[each for each in batch if isinstance(each, ChildProgress)],
                )
                self._writer.send(subjects.flow_news(worker, copy_id), news)

    def _queue(self, call: LedgerCall, item: LogPage | ChildProgress) -> None:
        if call.started and self._roster.get(call.started.worker, call.started.instance):
            self._unsent.setdefault((call.started.worker, call.started.instance), []).append(item)

    def _log(self, call: LedgerCall, after: int) -> Iterator[tuple[int, LogRecord]]:
        for position, record in self._ledger.records_of(call.position, after):
            if isinstance(record, LogRecord):
                yield position, self._with_result(record)

    def _with_result(self, record: LogRecord) -> LogRecord:
        if isinstance(record, StepEnded) and record.child and (child := self._ledger.find(record.child)):
            return replace(record, result=result_of(child))
        return record
