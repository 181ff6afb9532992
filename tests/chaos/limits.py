"""The limits of the chaos test, and how the tools' own ledger shows whether they held."""

from collections import Counter, defaultdict

# Each hundred tickets share a count, so calls race for the last room of one all through a run.
CAP = 28
PLACES = 4
POLICY = f"""
[[limit]]
name = "charges"
tools = ["charge"]
per = "input.ticket.substring(0, size(input.ticket) - 2)"
max = {CAP}
window = "30d"

[[limit]]
name = "refunds"
tools = ["refund"]
concurrent = {PLACES}
"""


def count_of(ticket):
    return ticket[:-2]


def charges_by_count(ledger):
    """The ids of the calls that started, under each count."""
    calls = defaultdict(set)
    for entry in ledger:
        if entry.tool == "charge":
            calls[count_of(entry.ticket)].add(entry.call_id)
    return calls


def crowds(ledger, tool="refund", places=PLACES):
    """Each start that made more runs at once than there are places, with all those runs."""
    running = {}
    for entry in ledger:
        if entry.tool == tool and entry.event == "start":
            running[entry.run] = entry
            if len(running) > places:
                yield entry, list(running.values())
        elif entry.tool == tool:
            del running[entry.run]


def check_caps(evidence):
    """`evidence.counted` is what an executor says that has only the journal to go by."""
    unchanged = {call_id for call_id, call in evidence.stored.items() if call.code in ("declined", "stopped")}
    ran = {entry.call_id for entry in evidence.ledger}
    # Their worker was lost before it wrote anything down, and the bus cannot know that.
    in_doubt = Counter(
        count_of(call.key)
        for call_id, call in evidence.stored.items()
        if (call.tool, call.state) == ("charge", "unknown") and call_id not in ran
    )
    for count, calls in charges_by_count(evidence.ledger).items():
        booked = len(calls - unchanged)
        if booked > CAP:
            yield "limit passed", f"{booked} charges were booked under {count!r}"
        if count in evidence.counted and evidence.counted[count] != booked + in_doubt[count]:
            yield "miscounted", f"{count!r} stands at {evidence.counted[count]}, not {booked} + {in_doubt[count]}"


def check_places(evidence, given_up_before, tool="refund", places=PLACES):
    for start, running in crowds(evidence.ledger, tool, places):
        held = [entry.call_id for entry in running if not given_up_before(evidence, entry, start.at)]
        if len(held) > places:
            yield "limit passed", f"{held} ran at once"
