"""Checking a call to a capability, and picking the models that may get it."""

from typing import Any

import msgspec
from msgspec.structs import replace

from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.calls import CallRequest, Rejected, Retry
from toolbus_contracts.core import CatalogEntry, Route, Routed
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.conversations import NO_SUCH_TURN, Earlier, Extent, LookupTurn, extent_of
from toolbus_contracts.models.estimates import estimate
from toolbus_contracts.models.matching import candidates, check_input
from toolbus_contracts.models.specs import ModelChoice
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import version_of
from toolbus_contracts.wire import NULL, Decoder

_decode_earlier: Decoder[Earlier] = Decoder(Earlier | Rejected | Retry)

# They are stored with the call. The executor chooses among them by health and load.
_MAX_CANDIDATES = 32


class KnownCapability:
    registered = True

    def __init__(self, name: str, entry: CatalogEntry, settings: Settings) -> None:
        spec = CAPABILITIES[name].spec
        self.revision = entry.revision
        self._name = name
        self._offers = entry.models
        self._schema = Schema(spec.input_schema, lazy=True)
        self._version = version_of(spec)
        self._settings = settings

    def fit(self, arguments: dict[str, Any], request: CallRequest) -> tuple[Route, dict[str, Any]]:
        if problem := self._schema.problem(arguments):
            raise InputProblem(problem)
        check_input(self._name, arguments, self._settings.max_schema_bytes)
        return self._route(arguments, request.choice, None), arguments

    async def with_earlier_turns(self, routed: Routed, link: Link) -> Routed:
        """Route a call that has `after` again, now for all that its model will read. Raises BusUnavailable."""
        request, arguments = routed.request, msgspec.json.decode(routed.request.input)
        lookup = LookupTurn(app=routed.app, principal=request.principal, call_id=arguments["after"])
        try:
            earlier = await link.ask(subjects.CORE, subjects.LOOKUP, lookup, _decode_earlier, 1)
            return replace(routed, route=self._route(arguments, request.choice, earlier.extent))
        except RequestRejected:
            refusal = InputProblem(NO_SUCH_TURN).failure
        except InputProblem as problem:
            refusal = problem.failure
        return replace(routed, request=replace(request, input=NULL), route=None, refusal=refusal)

    def _route(self, arguments: dict[str, Any], choice: ModelChoice | None, earlier: Extent | None) -> Route:
        extent, limit = extent_of(arguments, earlier), self._settings.max_conversation_bytes
        if extent.size > limit:
            message = f"The conversation has {extent.size:,} bytes; the limit is {limit:,}. Start a new one."
            raise InputProblem(message, "input-too-large")
        able = candidates(self._offers, self._name, arguments, extent, choice or ModelChoice())[:_MAX_CANDIDATES]
        return Route(
            version=self._version,
            effect="read",
            repeatable=True,
            # Each worker holds its model to that model's own timeout.
            timeout=max(offer.spec.timeout or self._settings.default_timeout for offer in able),
            models=[offer.id for offer in able],
            estimate=estimate([offer.spec for offer in able], self._name, arguments, extent),
            after=arguments.get("after"),
            extent=extent if self._name == "text-generation" else None,
        )
