import pytest

import toolbus

CAPABILITIES = ["text-generation", "image-to-text", "text-to-image", "text-to-speech", "automatic-speech-recognition"]


@pytest.fixture
def serve(testbed):
    """Start a bus with these models on one worker, and give a session that may use every capability."""

    async def start(*models, hooks=None, concurrency=32, policy=None, **settings):
        worker = toolbus.Worker("models", concurrency=concurrency)
        for model in models:
            worker.add_model(model, **(hooks or {}))
        start.bus = await testbed.start(worker, policy=policy, **settings)
        return start.bus.session("chat", principal="ann", tools=CAPABILITIES)

    return start
