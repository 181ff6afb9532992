"""A stand-in for a model: it knows a few phrases, and makes the calls that a model would."""

import re
from typing import Any

import anyio

from toolbus import ToolCall
from toolbus.adapters.vercel.chat import Asked, Exchange, Prompt, Question, Response, Say, Words

_HELP = (
    "I am a script, and know only a few phrases. Ask for the sales, for someone's orders, to refund an amount of an "
    "order, where a parcel is, for the dark or light theme, or for today's date."
)
_SECONDS_PER_WORD = 0.015

# A component's id, or a default tool's name, with the input for it.
Wish = tuple[str, dict[str, Any]]


class ScriptedModel:
    async def respond(self, prompt: Prompt, say: Say) -> Response:
        names = {tool.address.component if tool.address else tool.name: tool.name for tool in prompt.tools}
        last = prompt.history[-1]
        if isinstance(last, Question):
            wishes = _wishes(last.text)
            text = "" if wishes else _HELP
        else:
            targets = {name: target for target, name in names.items()}
            done = [(targets.get(part.name, ""), part) for part in last if isinstance(part, Exchange)]
            refunded = any(target == "refund-card" and _error(part) is None for target, part in done)
            wishes = [("sales-chart", {}), ("orders-table", {})] if refunded else []
            text = " ".join(_report(target, part) for target, part in done)
        for word in re.findall(r"\S+\s*", text):
            await say(word)
            await anyio.sleep(_SECONDS_PER_WORD)
        # Like some real providers, it gives the same ids in every turn.
        calls = [
            Asked(ToolCall(names.get(target, target), input, f"call_{number}", "demo", "script"))
            for number, (target, input) in enumerate(wishes)
        ]
        return Response([*([Words(text)] if text else []), *calls])


def _wishes(question: str) -> list[Wish]:
    text = question.lower()
    order = found[0].upper() if (found := re.search(r"\b[a-z]-\d+\b", text)) else None
    if order and "refund" in text:
        amount = re.search(r"(?<![\w-])(\d{1,7}(?:\.\d\d?)?)", text)
        return [("refund-card", {"order_id": order, "amount_cents": round(float(amount[1]) * 100) if amount else 500})]
    if order and re.search(r"where|parcel|track", text):
        return [("track_parcel", {"order_id": order})]
    wishes: list[Wish] = []
    if re.search(r"sales|chart|overview", text):
        wishes.append(("sales-chart", {"by": "customer" if "customer" in text else "item"}))
    if re.search(r"orders|table|overview", text):
        named = re.search(r"(\w+)['\u2019]s orders|orders (?:of|for|from) (\w+)", text)
        wishes.append(("orders-table", {"customer": (named[1] or named[2]).title()} if named else {}))
    if theme := re.search(r"\b(dark|light)\b", text):
        wishes.append(("page", {"theme": theme[1]}))
    if re.search(r"today|date", text):
        wishes.append(("today", {}))
    return wishes


def _error(exchange: Exchange) -> str | None:
    error = exchange.result.get("error") if isinstance(exchange.result, dict) else None
    return error["message"] if error else None


def _report(target: str, exchange: Exchange) -> str:
    if message := _error(exchange):
        return f"That did not go through. {message}"
    match target:
        case "sales-chart":
            return f"The chart shows sales by {exchange.input['by']}."
        case "orders-table":
            count = exchange.result["orders"]
            return f"The table has {count} order{'' if count == 1 else 's'}."
        case "refund-card":
            return f"I have refunded ${exchange.input['amount_cents'] / 100:,.2f} of {exchange.input['order_id']}."
        case "page":
            return f"The page is {exchange.input['theme']} now."
        case "today":
            return f"It is {exchange.result}."
    return "Done."
