"""What the authorizer has learnt from the executor about the tools that its rules concern."""

import time

from toolbus_actors.authorizer.rules import Rules, ToolKnowledge
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.policy import PolicyFacts, PolicyLookup
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.subjects import CORE
from toolbus_contracts.wire import Decoder, encode

_decode_facts: Decoder[PolicyFacts] = Decoder(PolicyFacts)

_MAX_SCHEMAS = 10_000
# How long it is believed that a name fits a tool, and that it fits none. That refuses calls, so it is soon asked again.
_FITS_SECONDS = 2.0
_FITS_NONE_SECONDS = 0.1
_NO_NAMES: frozenset[str] = frozenset()


class Catalogs:
    """A cache. A version's schema never changes; which tools there are does."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._schemas: dict[tuple[str, str | None], Schema | None] = {}
        # By name or pattern: whether it fits a tool, and until when that is believed.
        self._fits: dict[str, tuple[bool, float]] = {}

    def known(self, rules: Rules, tool: str, version: str | None) -> ToolKnowledge | None:
        """None if it has to be looked up. So it is for a call that names no version, which gets the newest."""
        schema, unknown = None, _NO_NAMES
        if rules.reads_input:
            if (tool, version) not in self._schemas:
                return None
            schema = self._schemas[tool, version]
        for name in _lookalikes(rules, tool):
            fits, until = self._fits.get(name, (False, 0))
            if until < time.monotonic():
                return None
            unknown = unknown if fits else unknown | {name}
        return ToolKnowledge(schema, unknown)

    async def look_up(self, rules: Rules, tool: str, version: str | None) -> ToolKnowledge:
        """Raises BusUnavailable if no executor leads."""
        names = _lookalikes(rules, tool)
        lookup = PolicyLookup(tool=tool, version=version, names=names)
        facts = await self._link.ask(CORE, subjects.POLICY_FACTS, lookup, _decode_facts, 1)
        # A schema matters only for its numbers.
        schema = Schema(facts.input_schema, lazy=True) if b'"number"' in encode(facts.input_schema) else None
        if version is not None and version == facts.version:
            if len(self._schemas) >= _MAX_SCHEMAS:
                del self._schemas[next(iter(self._schemas))]
            self._schemas[tool, version] = schema
        for name in names:
            fits = name not in facts.unknown
            self._fits[name] = fits, time.monotonic() + (_FITS_SECONDS if fits else _FITS_NONE_SECONDS)
        return ToolKnowledge(schema, frozenset(facts.unknown))


def _lookalikes(rules: Rules, tool: str) -> list[str]:
    return [name for names in rules.lookalikes(tool).values() for name in names]
