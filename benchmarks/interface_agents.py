"""One call through each tool-scope adapter, for the part `interfaces`.

A framework runs a whole turn, with a scripted model. Its twin "by hand" has a tool of the framework's own that makes
the plain call, so the difference between the two is the adapter's.
"""

import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langsmith import tracing_context
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import toolbus
from toolbus.adapters import langchain, openai_agents
from toolbus.adapters.anthropic import MessagesTools
from toolbus.adapters.openai import ChatTools, ResponsesTools
from toolbus.adapters.pydantic_ai import ToolbusToolset

# Makes one call, and gives the records that came back, or their JSON.
Way = Callable[[], Awaitable[Any]]

_turns = (f"turn-{number}" for number in itertools.count())


def ways(session: toolbus.Session, input: dict[str, Any]) -> dict[str, Way]:
    text = json.dumps(input)

    async def keep(records: list[dict[str, Any]]) -> str:
        """Give the records back."""
        return json.dumps((await session.call("keep", {"records": records})).output)

    def scope(**options: Any) -> Way:
        made = toolbus.ToolScope(session, turn=next(_turns), **options)

        async def call() -> Any:
            return (await made.run([toolbus.ToolCall("keep", text)], step=next(_turns)))[0].output

        return call

    async def chat() -> Any:
        call = {"id": "a", "type": "function", "function": {"name": "keep", "arguments": text}}
        response = {"choices": [{"finish_reason": "tool_calls", "message": {"tool_calls": [call]}}]}
        return (await ChatTools(session, turn=next(_turns)).run(response, step=0))[0]["content"]

    async def responses() -> Any:
        response = {"output": [{"type": "function_call", "call_id": "a", "name": "keep", "arguments": text}]}
        return (await ResponsesTools(session, turn=next(_turns)).run(response, step=0))[0]["output"]

    async def anthropic() -> Any:
        message = {"content": [{"type": "tool_use", "id": "a", "name": "keep", "input": input}]}
        return (await MessagesTools(session, turn=next(_turns)).run(message, step=0))[0]["content"][0]["content"]

    return {
        "tool scope": scope(),
        "tool scope with functions": scope(key=lambda *_: None, needs_approval=lambda *_: False),
        "OpenAI chat": chat,
        "OpenAI responses": responses,
        "Anthropic": anthropic,
        **_pydantic_ai(session, text, keep),
        **_langchain(session, input, keep),
        **_agents_sdk(session, text, keep),
    }


def _pydantic_ai(session: toolbus.Session, text: str, keep: Callable[..., Any]) -> dict[str, Way]:
    async def model(messages: list[Any], _: object) -> ModelResponse:
        return ModelResponse([TextPart("Done.") if messages[1:] else ToolCallPart("keep", text, "a")])

    bare, with_tool = pydantic_ai.Agent(FunctionModel(model)), pydantic_ai.Agent(FunctionModel(model), tools=[keep])

    async def turn(agent: Any, *toolsets: Any) -> Any:
        return (await agent.run("Go.", toolsets=toolsets)).all_messages()[2].parts[0].content

    return {
        "pydantic-ai": lambda: turn(bare, ToolbusToolset(session, turn=next(_turns))),
        "pydantic-ai by hand": lambda: turn(with_tool),
    }


class _LangChainModel(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> Any:
        return self


def _langchain(session: toolbus.Session, input: dict[str, Any], keep: Callable[..., Any]) -> dict[str, Way]:
    def way(**options: Any) -> Way:
        asking = (AIMessage("", tool_calls=[{"name": "keep", "args": input, "id": "a"}]) for _ in itertools.count())
        script = itertools.chain.from_iterable(zip(asking, itertools.repeat("Done.")))
        agent = create_agent(_LangChainModel(messages=script), **options)

        async def turn() -> Any:
            with tracing_context(enabled=False):
                return (await agent.ainvoke({"messages": [("user", "Go.")]}))["messages"][2].content

        return turn

    return {
        "LangChain": way(middleware=[langchain.ToolbusTools(session)]),
        "LangChain by hand": way(tools=[tool(keep)]),
    }


class _AgentsModel(agents.Model):
    def __init__(self, arguments: str) -> None:
        self._arguments = arguments

    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> agents.ModelResponse:
        item: Any = ResponseFunctionToolCall(type="function_call", call_id="a", name="keep", arguments=self._arguments)
        if input[1:]:
            done = ResponseOutputText(type="output_text", text="Done.", annotations=[])
            item = ResponseOutputMessage(type="message", id="m", role="assistant", status="completed", content=[done])
        return agents.ModelResponse([item], agents.Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


def _agents_sdk(session: toolbus.Session, text: str, keep: Callable[..., Any]) -> dict[str, Way]:
    agents.set_tracing_disabled(True)
    bare = agents.Agent("bench", model=_AgentsModel(text))
    with_tool = bare.clone(tools=[agents.function_tool(keep, strict_mode=False)])

    async def turn(agent: Any) -> Any:
        return (await agents.Runner.run(agent, "Go.")).new_items[1].output

    async def adapted() -> Any:
        return await turn(await openai_agents.ToolbusTools(session, turn=next(_turns)).add_to(bare))

    return {"Agents SDK": adapted, "Agents SDK by hand": lambda: turn(with_tool)}
