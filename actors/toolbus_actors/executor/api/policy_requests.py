"""What comes from authorizers: questions about the tools that their rules concern, and word of their policy."""

import fnmatch

from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.actor import from_core
from toolbus_contracts import subjects
from toolbus_contracts.lifecycle.bus_records import PolicyServed
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.policy import PolicyFacts, PolicyLookup, PolicyRequired, RequirePolicy
from toolbus_contracts.tools import version_of
from toolbus_contracts.wire import Decoder

_decode_request: Decoder[PolicyLookup | RequirePolicy] = Decoder(PolicyLookup | RequirePolicy)


class PolicyRequests:
    """Answers from the catalog, whether or not a tool's worker is up."""

    def __init__(self, term: Term) -> None:
        self._link, self._facts, self._writer = term.link, term.ledger.facts, term.writer
        self.handlers = {subjects.POLICY_FACTS: from_core(self._on_request)}

    def _on_request(self, reply: str, data: bytes) -> None:
        if not reply:
            return
        if isinstance(request := _decode_request(data), PolicyLookup):
            self._link.send(reply, self._look_up(request))
            return
        if request.from_now_on and not self._facts.policy_required:
            self._writer.add(PolicyServed(at=self._writer.now()))
        self._writer.send(reply, PolicyRequired(required=self._facts.policy_required))

    def _look_up(self, lookup: PolicyLookup) -> PolicyFacts:
        tools = self._facts.tools
        unknown = [
            name for name in lookup.names if name not in tools and not fnmatch.filter([*tools, *CAPABILITIES], name)
        ]
        if lookup.tool in CAPABILITIES:
            spec = CAPABILITIES[lookup.tool].spec
        elif known := tools.get(lookup.tool):
            spec = known.versions.get(lookup.version or "", known.newest).spec
        else:
            return PolicyFacts(unknown=unknown)
        return PolicyFacts(version=version_of(spec), input_schema=spec.input_schema, unknown=unknown)
