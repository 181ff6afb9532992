"""A scripted model that takes conversations."""

from toolbus import Model, ModelReply

TEXT = "text-generation"
EVERYTHING = ["system", "messages", "images", "tools", "tool_choice", "max_output_tokens"]


def talker(name, *replies, parameters=EVERYTHING, **options):
    """Gives or raises these in turn, and then says "ok". `model.run.requests` holds what it was asked."""
    left = list(replies)

    async def run(request):
        run.requests.append(request)
        if isinstance(reply := left.pop(0) if left else ModelReply(text="ok"), Exception):
            raise reply
        return reply

    run.requests = []
    return Model(run, provider="acme", model=name, capabilities=[TEXT], parameters=parameters, **options)


def asks_weather(*ids, arguments="{}", **more):
    return ModelReply(tool_calls=[{"id": id, "name": "weather", "arguments": arguments} for id in ids], **more)
