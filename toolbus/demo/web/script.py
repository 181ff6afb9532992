"""A stand-in for a model: it knows a few phrases, and makes the calls that a model would."""

import re
from typing import Any

import anyio

from toolbus import ToolCall
from toolbus.adapters.vercel.chat import Asked, Exchange, Prompt, Question, Response, Say, Words

_HELP = (
    "I am a script, and know only a few phrases. Ask for the sales, for someone's orders, to refund an amount of an "
    "order, to return an order, where a parcel is, for the dark or light theme, or for today's date."
)
_ORDER = re.compile(r"\b[a-z]-\d+\b")
# Whatever may be part of an amount, and then the spellings that can mean only one.
_NUMBER = re.compile(r"(?:[-\u2212$\u20ac\u00a3] ?){0,2}[.,]?\d(?:[\d.,]*\d)?(?: ?(?:%|(?:cents?|euros?|k)\b)|\w*)")
_DOLLARS = re.compile(r"\$?\s*(?P<whole>\d{0,7}|[1-9]\d{0,2}(?:,\d{3}){1,2})(?:[.,](?P<fraction>\d\d?))?")
_CENTS = re.compile(r"(\d{1,7})\s*cents?")

# A tool, as `component.tool` or a default tool's name, with the input for it.
Wish = tuple[str, dict[str, Any]]


class ScriptedModel:
    def __init__(self, seconds_per_word: float = 0.03) -> None:
        self._seconds_per_word = seconds_per_word

    async def respond(self, prompt: Prompt, say: Say) -> Response:
        names = {
            f"{tool.address.component}.{tool.address.tool}" if tool.address else tool.name: tool.name
            for tool in prompt.tools
        }
        last = prompt.history[-1]
        if isinstance(last, Question):
            text, wishes = _understand(last.text.lower())
        else:
            targets = {name: target for target, name in names.items()}
            done = [(targets.get(part.name, ""), part) for part in last if isinstance(part, Exchange)]
            refunded = any(target == "refund-card.refund" and not _setback(part) for target, part in done)
            wishes = [("sales-chart.show", {}), ("orders-table.show", {})] if refunded else []
            text = " ".join(_setback(part) or _report(target, part) for target, part in done)
        for word in re.findall(r"\S+\s*", text):
            await say(word)
            await anyio.sleep(self._seconds_per_word)
        # Like some real providers, it gives the same ids in every turn.
        calls = [
            Asked(ToolCall(names.get(target, target), input, f"call_{number}", "demo", "script"))
            for number, (target, input) in enumerate(wishes)
        ]
        return Response([*([Words(text)] if text else []), *calls])


def _understand(text: str) -> tuple[str, list[Wish]]:
    """What to say, and what to call."""
    orders = [order.upper() for order in _ORDER.findall(text)]
    if "refund" in text:
        if len(orders) != 1 or not (cents := _cents(_ORDER.sub(" ", text))):
            order = orders[0] if len(orders) == 1 else "A-1"
            return f'How much, and of which order? Say it in full, as in "Refund $12.50 of {order}".', []
        return "", [("refund-card.refund", {"order_id": orders[0], "amount_cents": cents})]
    if orders and "return" in text:
        return "", [("refund-card.return", {"order_id": orders[0]})]
    if orders and re.search(r"where|parcel|track", text):
        return "", [("track_parcel", {"order_id": orders[0]})]
    wishes: list[Wish] = []
    if re.search(r"\b(sales|chart|overview)\b", text):
        wishes.append(("sales-chart.show", {"by": "customer" if "customer" in text else "item"}))
    if re.search(r"\b(orders|table|overview)\b", text):
        named = re.search(r"(\w+)['\u2019]s orders|orders (?:of|for|from) (\w+)", text)
        wishes.append(("orders-table.show", {"customer": (named[1] or named[2]).title()} if named else {}))
    if theme := re.search(r"\b(dark|light)\b", text):
        wishes.append(("page.set-theme", {"theme": theme[1]}))
    if re.search(r"\b(today|date)\b", text):
        wishes.append(("today", {}))
    return "" if wishes else _HELP, wishes


def _cents(text: str) -> int | None:
    """None unless the text has exactly one amount, in dollars or cents and above 0."""
    numbers = [number.strip() for number in _NUMBER.findall(text)]
    if len(numbers) != 1:
        return None
    if found := _CENTS.fullmatch(numbers[0]):
        return int(found[1])
    if found := _DOLLARS.fullmatch(numbers[0]):
        return int(found["whole"].replace(",", "") or 0) * 100 + int((found["fraction"] or "").ljust(2, "0"))
    return None


def _setback(exchange: Exchange) -> str | None:
    told = exchange.result if isinstance(exchange.result, dict) else {}
    if error := told.get("error"):
        return f"That did not go through. {error['message']}"
    if told.get("status") in ("waiting", "paused", "awaiting-approval"):
        return "That has begun, and goes on by itself. You can follow it here."
    return None


def _report(target: str, exchange: Exchange) -> str:
    match target:
        case "sales-chart.show":
            return f"The chart shows sales by {exchange.input['by']}."
        case "orders-table.show":
            count = exchange.result["orders"]
            return f"The table has {count} order{'' if count == 1 else 's'}."
        case "refund-card.refund":
            ran = exchange.result.get("edited_input", exchange.input)
            return f"I have refunded ${ran['amount_cents'] / 100:,.2f} of {ran['order_id']}."
        case "page.set-theme":
            return f"The page is {exchange.input['theme']} now."
        case "today":
            return f"It is {exchange.result}."
    return "Done."
