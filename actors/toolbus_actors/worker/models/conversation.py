"""Putting a conversation together for a model, from its earlier turns and the call's new messages."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from toolbus_actors.worker.models.model import ModelReply
from toolbus_actors.worker.models.turns import Turn
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.models.conversations import CUT_OFF

Json = dict[str, Any]

# What every provider takes as the id of a tool call.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_LONGEST_ID = 256
_INHERITED = ("system", "tools")


def continued(turns: Sequence[Turn], input: Json) -> Json:
    """The input with the whole conversation in `messages`, and the latest instructions and tools.

    Raises InputProblem where a provider would only answer 400.
    """
    whole: Json = {}
    messages: list[Json] = []
    # The ids of the tool calls that the model wrote itself, which it gets back as they are.
    own_ids: set[str] = set()
    for turn in turns:
        asked, reply = msgspec.json.decode(turn.input), msgspec.json.decode(turn.reply)
        whole |= {name: asked[name] for name in _INHERITED if name in asked}
        messages += [*_new_messages(asked), _reply_message(reply)]
        if turn.provider_state is not None:
            own_ids.update(call["id"] for call in reply.get("tool_calls", ()))
            if turn.provider_state:
                messages[-1]["provider_state"] = msgspec.json.decode(turn.provider_state)
    messages += _new_messages(input)
    _check_answers(messages)
    for message in messages:
        _make_portable(message, own_ids)
    whole |= {name: value for name, value in input.items() if name not in ("prompt", "after")}
    _check_choice(whole)
    return whole | {"messages": messages}


def _new_messages(input: Json) -> list[Json]:
    if "prompt" in input:
        return [{"role": "user", "content": input["prompt"]}]
    # An SDK's message has fields that are null or empty, which some providers refuse.
    return [
        {"content": None if given.get("tool_calls") else ""}
        | {name: given[name] for name in ("role", "content", "name", "tool_calls", "tool_call_id") if given.get(name)}
        for given in input["messages"]
    ]


def _reply_message(reply: Json) -> Json:
    calls = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in reply.get("tool_calls", ())
    ]
    if calls:
        return {"role": "assistant", "content": reply["text"] or None, "tool_calls": calls}
    return {"role": "assistant", "content": reply["text"]}


def _check_answers(messages: list[Json]) -> None:
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            if (id := message.get("tool_call_id", "")) not in waiting:
                raise InputProblem(f"$.messages: no tool call with the id {id!r} waits for an answer here.")
            waiting.remove(id)
        elif waiting:
            break
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    if waiting:
        raise InputProblem(f"$.messages: the tool call {waiting[0]!r} must first be answered by a 'tool' message.")


def _check_choice(whole: Json) -> None:
    names = [tool["function"]["name"] for tool in whole.get("tools", ())]
    choice = whole.get("tool_choice")
    if (choice == "required" and not names) or (isinstance(choice, dict) and choice["function"]["name"] not in names):
        raise InputProblem("$.tool_choice: it asks for a tool that is not among the tools.")
    if not names:
        whole.pop("tool_choice", None)


def _make_portable(message: Json, own_ids: set[str]) -> None:
    """Providers refuse a history with a malformed call, so one slip of a model would end the conversation."""

    def portable(id: str) -> str:
        return id if id in own_ids or _PORTABLE_ID.fullmatch(id) else _made_id(id)

    if "tool_call_id" in message:
        message["tool_call_id"] = portable(message["tool_call_id"])
    for call in message.get("tool_calls", ()):
        function = call["function"]
        call["id"], call["type"] = portable(call["id"]), "function"
        function["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", function["name"])[:64] or "_"
        try:
            msgspec.json.decode(text := function["arguments"], type=dict)
        except (msgspec.DecodeError, RecursionError):
            function["arguments"] = to_json({"invalid_json": text} if text.strip() else {}).decode()


def _made_id(seed: str) -> str:
    return f"call_{hashlib.sha256(seed.encode()).hexdigest()[:24]}"


def tool_calls_of(reply: ModelReply, messages: list[Json], call_id: str) -> list[Json]:
    """The output's `tool_calls`. Some providers send no ids, or the same again, so each gets one of its own."""
    taken = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    calls = []
    for position, call in enumerate(reply.tool_calls):
        id = call.get("id") or ""
        if not id or id in taken or len(id) > _LONGEST_ID or not id.isprintable():
            id = _made_id(f"{call_id} {position}")
        taken.add(id)
        calls.append({"id": id, "name": call["name"], "arguments": call["arguments"]})
    # No text at all would pass for a call without arguments.
    if calls and reply.finish_reason == "length" and not calls[-1]["arguments"].strip():
        calls[-1]["arguments"] = CUT_OFF
    return calls
