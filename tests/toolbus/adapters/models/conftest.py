"""A loopback server that follows OpenAI's published API, errors included."""

import base64
import json
import socket
from email import message_from_bytes, policy

import anyio
import pytest
import uvicorn
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import toolbus
from toolbus.adapters import openai, pydantic_ai
from toolbus_contracts.models.capabilities import CAPABILITIES

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


class Provider:
    """`script[model]` changes how that model answers. `requests` holds each path and body."""

    def __init__(self, url):
        self.client = AsyncOpenAI(base_url=f"{url}/v1", api_key="sk-planted")
        self.requests = []
        self.script = {}
        self.hung_up = anyio.Event()

    async def handle(self, request):
        raw, path = await request.body(), request.path_params["path"]
        body = json.loads(raw) if "json" in request.headers["content-type"] else _form(request, raw)
        self.requests.append((path, body))
        how = self.script.get(body["model"], {})
        if "status" in how:
            message = how.get("message", "Key sk-planted failed.")
            error = {"message": message, "type": "error", "param": None, "code": how.get("code")}
            return JSONResponse({"error": error}, how["status"], how.get("headers"))
        if path == "chat/completions":
            return StreamingResponse(self._chunks(body, how), media_type="text/event-stream")
        if path == "audio/speech":
            return Response(b"sound as " + body["response_format"].encode(), media_type="application/octet-stream")
        if path == "audio/transcriptions":
            return JSONResponse(_transcript(body))
        images = [{"b64_json": base64.b64encode(PNG + bytes([n])).decode()} for n in range(int(body.get("n", 1)))]
        return JSONResponse({"created": 1, "data": how.get("data", images)})

    async def _chunks(self, body, how):
        def chunk(**fields):
            head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": body["model"]}
            return f"data: {json.dumps(head | fields)}\n\n"

        if "error" in how:
            yield f"data: {json.dumps({'error': how['error']})}\n\n"
            return
        texts = [{how.get("field", "content"): piece} for piece in how.get("pieces", ["Hel", "lo"])]
        for delta in how.get("deltas", texts):
            yield chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
        if how.get("hang"):
            try:
                await anyio.sleep_forever()
            finally:
                self.hung_up.set()
        if how.get("cut"):
            return
        yield chunk(choices=[{"index": 0, "delta": {}, "finish_reason": how.get("finish", "stop")}])
        usage = how.get("usage", {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9})
        if body.get("stream_options", {}).get("include_usage") and usage:
            yield chunk(choices=[], usage=usage)
        yield "data: [DONE]\n\n"


def _form(request, raw):
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    fields = {}
    for part in message_from_bytes(head + raw, policy=policy.HTTP).iter_parts():
        name, data = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
        value = (part.get_filename(), data) if part.get_filename() else data.decode()
        fields[name] = [*fields.get(name, []), value] if name.endswith("[]") else value
    return fields


def _transcript(body):
    if body["response_format"] == "json":
        return {"text": "Hi there"}
    found = {"text": "Hi there", "language": "english", "duration": 1.25}
    if "segment" in body["timestamp_granularities[]"]:
        found["segments"] = [{"id": 0, "text": " Hi there", "start": 0.0, "end": 1.2}]
    if "word" in body["timestamp_granularities[]"]:
        found["words"] = [{"word": "Hi", "start": 0.0, "end": 0.4}, {"word": "there", "start": 0.5, "end": 1.2}]
    return found


@pytest.fixture
async def provider():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        provider = Provider(f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = Starlette(routes=[Route("/v1/{path:path}", provider.handle, methods=["POST"])])
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
        async with anyio.create_task_group() as tasks, provider.client:
            tasks.start_soon(server.serve, [listener])
            yield provider
            server.should_exit = True


@pytest.fixture(params=["openai", "pydantic-ai"])
def make(request, provider):
    def model(name, kind="language_model", client=provider.client, **options):
        if request.param == "openai":
            return getattr(openai, kind)(client, name, **options)
        return getattr(pydantic_ai, kind)(
            OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client)), **options
        )

    return model


@pytest.fixture
def serve(testbed):
    async def start(*models):
        worker = toolbus.Worker("models")
        for model in models:
            worker.add_model(model)
        start.bus = await testbed.start(worker)
        return start.bus.session("chat", principal="ann", tools=list(CAPABILITIES))

    return start
