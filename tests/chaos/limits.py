"""The limits of the chaos test, and how the tools' own ledger shows whether they held."""

from collections import Counter, defaultdict

# The window is longer than a wrong clock is off. Each hundred tickets share a count, so calls race for the
# last room of one all through a run.
CAP = 30
PLACES = 4
POLICY = f"""
[[limit]]
name = "charges"
tools = ["charge"]
per = "input.ticket.substring(0, size(input.ticket) - 2)"
max = {CAP}
window = "365d"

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
    codes = {result.call_id: result.error.code for _, result in evidence.told if result.error}
    codes |= {call_id: call.code for call_id, call in evidence.stored.items()}
    done = {entry.call_id for entry in evidence.ledger if entry.event == "done"}
    ran = {entry.call_id for entry in evidence.ledger}
    # Their worker was lost before it wrote anything down, and the bus cannot know that.
    in_doubt = Counter(
        count_of(call.key)
        for call_id, call in evidence.stored.items()
        if evidence.counted and (call.tool, call.state) == ("charge", "unknown") and call_id not in ran
    )
    for count, calls in charges_by_count(evidence.ledger).items():
        least = sum(each in done or codes.get(each) == "tool-failed" for each in calls)
        most = sum(codes.get(each) != "declined" for each in calls) + in_doubt[count]
        if least > CAP:
            yield "limit passed", f"{least} charges were booked under {count!r}"
        if not least <= evidence.counted.get(count, least) <= most:
            yield "miscounted", f"{count!r} stands at {evidence.counted[count]}, and {least} to {most} were booked"


def check_places(evidence, given_up_before):
    for start, running in crowds(evidence.ledger):
        held = [entry.call_id for entry in running if not given_up_before(evidence, entry, start.at)]
        if len(held) > PLACES:
            yield "limit passed", f"{held} ran at once"
