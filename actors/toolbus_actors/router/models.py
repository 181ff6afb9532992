"""Checking a call to a capability, and picking the models that may get it."""

from typing import Any

from toolbus_contracts.calls import CallRequest
from toolbus_contracts.core import CatalogEntry, Route
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.conversations import extent_of
from toolbus_contracts.models.estimates import estimate
from toolbus_contracts.models.matching import candidates, check_input
from toolbus_contracts.models.specs import ModelChoice
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import version_of

# They are stored with the call. The executor chooses among them by health and load.
_MAX_CANDIDATES = 32


class KnownCapability:
    registered = True

    def __init__(self, name: str, entry: CatalogEntry, settings: Settings) -> None:
        spec = CAPABILITIES[name].spec
        self.revision = entry.revision
        self._name = name
        self._offers = entry.models
        self._schema = Schema(spec.input_schema)
        self._version = version_of(spec)
        self._settings = settings

    def fit(self, arguments: dict[str, Any], request: CallRequest) -> tuple[Route, dict[str, Any]]:
        if problem := self._schema.problem(arguments):
            raise InputProblem(problem)
        check_input(arguments, self._settings.max_schema_bytes)
        able = candidates(self._offers, self._name, arguments, request.choice or ModelChoice())[:_MAX_CANDIDATES]
        route = Route(
            version=self._version,
            effect="read",
            repeatable=True,
            # Each worker holds its model to that model's own timeout.
            timeout=max(offer.spec.timeout or self._settings.default_timeout for offer in able),
            models=[offer.id for offer in able],
            estimate=estimate([offer.spec for offer in able], self._name, arguments, extent_of(arguments)),
        )
        return route, arguments
