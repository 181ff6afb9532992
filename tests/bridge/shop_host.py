"""The demo's page and bridge as a process that a test can kill, on a bus and a shop that outlive it."""

import sys

from toolbus import ToolCall
from toolbus.adapters.vercel.chat import Asked, Question, Response, VercelChat
from toolbus.bridge import Bridge, Limits, serve_http
from toolbus.cli.service import run_service
from toolbus.demo.web.script import ScriptedModel
from toolbus.demo.web.serve import shop_app
from toolbus.demo.web.storefront import shop_catalog


class Model(ScriptedModel):
    async def respond(self, prompt, say):
        last = prompt.history[-1]
        if isinstance(last, Question) and last.text.startswith("probe "):
            (name,) = (tool.name for tool in prompt.tools if tool.address and tool.address.tool == last.text[6:])
            return Response([Asked(ToolCall(name, {"n": 1}))])
        return await super().respond(prompt, say)


async def start(service):
    catalog = shop_catalog()
    for effect in ("read", "write"):
        catalog.add("probe", effect, description="Waits for the test.", effect=effect, input_schema={"type": "object"})
    bridge = Bridge(catalog, chat=VercelChat(Model()), limits=Limits(tab_lease=4, turns_per_minute=999))
    await service.enter(bridge.serve())
    return await service.enter(serve_http(bridge, port=int(sys.argv[1]), app=shop_app(bridge, None)))


run_service(start)
