import threading
import time

import anyio
import pytest
from msgspec import to_builtins

import toolbus
from toolbus import Media, Model, ModelError, ModelReply
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Done, Rejected
from toolbus_contracts.wire import Decoder
from toolbus_contracts.work import RegisterModel

TEXT = "text-generation"
HI = {"prompt": "hi"}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


def text_model(name, *, fails=None, asked=None, delay=0, provider="acme", **options):
    async def run(request):
        if asked is not None:
            asked.append(name)
        await anyio.sleep(delay)
        if fails:
            raise fails
        return ModelReply(text=f"from {name}", finish_reason="stop")

    return Model(run, provider=provider, model=name, capabilities=[TEXT], **options)


def tried(result):
    return [(each.model, each.code) for each in result.tried]


async def test_the_lowest_rank_that_matches_the_selector_gets_the_call(serve):
    session = await serve(
        text_model("big", rank=2, tier="premium", tags=["smart", "eu"]),
        text_model("small", rank=1, tags=["fast", "eu"]),
        text_model("other", rank=3, provider="zeta"),
    )
    for selector, expected in [
        ({}, "small"),
        ({"model": "big"}, "big"),
        ({"model": "zeta/other"}, "other"),
        ({"provider": "zeta"}, "other"),
        ({"tier": "premium"}, "big"),
        ({"tags": ["eu"]}, "small"),
        ({"tags": ["eu", "smart"]}, "big"),
    ]:
        assert (await session.call(TEXT, HI, **selector)).unwrap()["model"] == expected


async def test_no_model_says_what_was_missing_and_leaves_the_key_free(serve):
    session = await serve(text_model("small", tags=["fast"]))
    missing = await session.call(TEXT, HI, key="k", provider="acme", tags=["smart"])
    assert (missing.error.code, missing.error.ran) == ("no-model", "no")
    assert missing.error.message == "No live model serves text-generation with the provider 'acme' and the tag 'smart'."
    assert (await session.call("text-to-image", HI)).error.message == "No live model serves text-to-image."
    assert (await session.call(TEXT, HI, key="k")).ok


async def test_a_call_goes_only_to_a_model_that_honours_all_of_it(serve):
    session = await serve(
        text_model("plain"),
        text_model("warm", rank=1, parameters=["temperature"]),
        text_model("top", rank=2, parameters={"top_k": [1, 2]}),
    )
    assert (await session.call(TEXT, HI | {"temperature": 0})).output["model"] == "warm"
    assert (await session.call(TEXT, HI | {"response_format": "text", "stop_sequences": []})).output["model"] == "plain"
    for extra, code, named in [
        ({"top_p": 0.5}, "parameter-not-supported", "'top_p'"),
        ({"top_k": 3}, "parameter-not-supported", "'top_k'"),
        ({"top_k": 1, "temperature": 1}, "parameter-not-supported", "'top_k'"),
        ({"json_schema": {}}, "parameter-not-supported", "'json_schema'"),
        ({"provider_options": {"seed": 1}}, "parameter-not-supported", "'seed'"),
        ({"references": {"source": ["x"]}}, "asset-slot-not-supported", "'source'"),
    ]:
        error = (await session.call(TEXT, HI | extra)).error
        assert (error.code, named in error.message) == (code, True), error


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ModelError("model-rate-limited"), "model-rate-limited"),
        (ModelError("model-unavailable"), "model-unavailable"),
        (RuntimeError("key sk-secret"), "model-failed"),
    ],
)
async def test_an_outage_falls_back_and_the_model_cools_down(serve, error, code):
    asked = []
    session = await serve(text_model("a", fails=error, asked=asked), text_model("b", rank=1, asked=asked))
    first = await session.call(TEXT, HI)
    assert (first.output["text"], tried(first)) == ("from b", [("a", code), ("b", None)])
    assert tried(await session.call(TEXT, HI)) == [("b", None)]
    assert asked == ["a", "b", "b"]
    assert [(each.envelope.model, each.healthy) for each in await serve.bus.models()] == [("a", False), ("b", True)]
    assert "sk-secret" not in repr(first._sent)
    assert str(error) in repr((await serve.bus.history(first.call_id)).records)


async def test_a_model_is_preferred_again_after_it_has_cooled(serve):
    failures = [ModelError("model-unavailable")]

    async def run(request):
        if failures:
            raise failures.pop()
        return ModelReply(text="back")

    flaky = Model(run, provider="acme", model="a", capabilities=[TEXT])
    session = await serve(flaky, text_model("b", rank=1), model_cooldown=0.2)
    with anyio.fail_after(10):
        while (await session.call(TEXT, HI)).output["text"] != "back":
            await anyio.sleep(0.05)
    assert all(each.healthy for each in await serve.bus.models())


async def test_a_provider_is_not_asked_again_before_its_retry_after(serve):
    times = []

    async def run(request):
        times.append(time.monotonic())
        if len(times) == 1:
            raise ModelError("model-rate-limited", retry_after=0.8)
        return ModelReply(text="now")

    session = await serve(Model(run, provider="acme", model="a", capabilities=[TEXT]))
    limited = await session.call(TEXT, HI)
    assert (limited.error.code, limited.error.retryable) == ("model-rate-limited", True)
    assert (await session.call(TEXT, HI)).ok
    assert times[1] - times[0] >= 0.8


async def test_a_call_that_cannot_outwait_a_retry_after_is_told_at_once(serve):
    asked = []
    limited = text_model("a", fails=ModelError("model-rate-limited", retry_after="900"), asked=asked, delay=0.1)
    session = await serve(limited, text_model("b", rank=1, fails=ModelError("model-unavailable")), concurrency=1)
    calls = [await session.submit(TEXT, HI, model="a") for _ in range(2)]
    patient = await session.submit(TEXT, HI, model="a", start_within=2000)
    errors = [(await session.wait(each.call_id, 20)).error for each in calls]
    assert [(each.code, each.ran) for each in errors] == [("model-rate-limited", "yes"), ("model-rate-limited", "no")]
    with anyio.fail_after(20):
        assert (await session.call(TEXT, HI, model="a")).error.code == "model-rate-limited"
        assert (await session.call(TEXT, HI)).error.code == "model-unavailable"
    assert ((await session.wait(patient.call_id, 0)).state, asked) == ("queued", ["a"])


async def test_an_adapter_that_makes_up_a_code_has_failed_and_no_more(serve):
    async def run(request):
        raise ModelError("rate-limited")

    session = await serve(Model(run, provider="acme", model="a", capabilities=[TEXT]), text_model("b", rank=1))
    assert tried(await session.call(TEXT, HI)) == [("a", "model-failed"), ("b", None)]


async def test_a_plain_function_runs_as_many_times_at_once_as_its_worker_allows(serve):
    together = threading.Barrier(50, timeout=20)

    def run(request):
        together.wait()
        return ModelReply(text="")

    session = await serve(Model(run, provider="acme", model="a", capabilities=[TEXT]), concurrency=50)
    calls = [await session.submit(TEXT, HI) for _ in range(50)]
    assert all([(await session.wait(each.call_id)).ok for each in calls])


@pytest.mark.parametrize("code", ["model-rejected-input", "model-refused"])
async def test_bad_input_and_refusals_do_not_fall_back_or_cool_a_model(serve, code):
    session = await serve(text_model("a", fails=ModelError(code)), text_model("b", rank=1))
    for _ in range(2):
        result = await session.call(TEXT, HI)
        assert (result.error.code, result.error.retryable, tried(result)) == (code, False, [("a", code)])


async def test_a_pinned_call_does_not_fall_back_even_to_the_same_model_elsewhere(serve):
    down = ModelError("model-unavailable")
    session = await serve(text_model("a", fails=down), text_model("a", provider="zeta", rank=1))
    assert tried(await session.call(TEXT, HI, model="a")) == [("a", "model-unavailable")]


async def test_a_call_makes_at_most_four_requests(serve):
    asked = []
    down = ModelError("model-unavailable")
    session = await serve(*(text_model(f"m{n}", rank=n, fails=down, asked=asked) for n in range(6)))
    result = await session.call(TEXT, HI)
    assert (result.error.code, asked, result.attempts) == ("model-unavailable", ["m0", "m1", "m2", "m3"], 4)


@pytest.mark.parametrize(("own", "callers", "cools"), [(0.3, None, True), (None, 0.5, False)])
async def test_each_request_has_its_own_timeout(serve, own, callers, cools):
    session = await serve(text_model("slow", delay=60, timeout=own), text_model("b", rank=1))
    result = await session.call(TEXT, HI, timeout=callers, start_within=30)
    assert tried(result) == [("slow", "model-timeout"), ("b", None)]
    assert (await serve.bus.models())[0].healthy is not cools


async def test_equal_ranks_share_the_load_and_a_full_worker_spills_to_the_next_rank(testbed):
    started, go = [], anyio.Event()

    def held(name, rank):
        async def run(request):
            started.append(name)
            await go.wait()
            return ModelReply(text="")

        return Model(run, provider="acme", model=name, capabilities=[TEXT], rank=rank)

    near, far = toolbus.Worker("near", concurrency=4), toolbus.Worker("far")
    near.add_model(held("a", 0))
    near.add_model(held("b", 0))
    far.add_model(held("c", 1))
    session = (await testbed.start(near, far)).session("s", principal="p", tools=[TEXT])
    calls = [await session.submit(TEXT, HI) for _ in range(5)]
    with anyio.fail_after(10):
        while len(started) < 5:
            await anyio.sleep(0.01)
    go.set()
    assert sorted(started) == ["a", "a", "b", "b", "c"]
    assert all([(await session.wait(each.call_id)).ok for each in calls])


async def test_the_second_model_gets_the_input_that_the_first_one_changed(serve):
    seen = []

    async def spoil(request):
        request.input.clear()
        request.references["source"].clear()
        raise RuntimeError

    async def look(request):
        seen.append((request.input, request.references))
        return ModelReply(text="a square")

    session = await serve(
        Model(spoil, provider="acme", model="a", capabilities=["image-to-text"]),
        Model(look, provider="acme", model="b", capabilities=["image-to-text"], rank=1),
    )
    image = await session.artifacts.put(PNG)
    assert (await session.call("image-to-text", {"prompt": "What?", "references": {"source": [image.id]}})).ok
    assert seen == [({"prompt": "What?"}, {"source": [Media(PNG, "image/png")]})]


async def test_a_failed_image_model_never_falls_back_to_one_that_writes_text(serve):
    async def draw(request):
        raise RuntimeError("password=hunter2")

    session = await serve(Model(draw, provider="acme", model="d", capabilities=["text-to-image"]), text_model("t"))
    result = await session.call("text-to-image", HI)
    assert (result.error.code, result.output, tried(result)) == ("model-failed", None, [("d", "model-failed")])
    assert "hunter2" not in repr(result.for_model())


async def test_a_stream_says_when_it_starts_over(serve):
    def streaming(name, rank, error):
        def run(request):
            for piece in (name, "-", "end"):
                request.stream(piece)
            if error:
                raise error
            return ModelReply(text=f"{name}-end")

        return Model(run, provider="acme", model=name, capabilities=[TEXT], rank=rank)

    session = await serve(streaming("a", 0, ModelError("model-unavailable")), streaming("b", 1, None))
    shown, everything = "", ""

    def show(update):
        nonlocal shown, everything
        shown = ("" if update.data.get("restart") else shown) + update.data["text"]
        everything += update.data["text"]

    result = await session.call(TEXT, HI, on_progress=show)
    assert (shown, everything) == (result.output["text"], "a-endb-end")


async def test_cancel_stops_the_request(serve):
    began, stopped = anyio.Event(), anyio.Event()

    async def run(request):
        began.set()
        try:
            await anyio.sleep(60)
        finally:
            stopped.set()

    session = await serve(Model(run, provider="acme", model="a", capabilities=[TEXT]), text_model("b", rank=1))
    call = await session.submit(TEXT, HI)
    await began.wait()
    assert tried(await session.cancel(call.call_id)) == [("a", "cancelled")]
    with anyio.fail_after(10):
        await stopped.wait()
    assert (await serve.bus.models())[0].healthy


async def test_keys_scope_and_policy_hold_for_capabilities(serve):
    asked = []
    session = await serve(
        text_model("a", asked=asked),
        text_model("b", rank=1),
        policy=lambda call: "deny" if "secret" in call.input["prompt"] else "allow",
    )
    first = await session.call(TEXT, HI, key="k")
    again = await session.call(TEXT, HI, key="k")
    assert (again.replayed, again.output, tried(again), asked) == (True, first.output, [("a", None)], ["a"])
    assert (await session.call(TEXT, HI, key="k", model="b")).error.code == "key-conflict"
    assert (await session.call(TEXT, {"prompt": "secret"})).error.code == "policy-denied"
    assert (await session.narrowed([]).call(TEXT, HI)).error.code == "out-of-scope"
    assert [spec.name for spec in await session.definitions()] == [TEXT]


async def test_a_result_replays_after_its_model_has_gone_and_a_queued_call_ends(testbed):
    worker = toolbus.Worker("models", concurrency=1)
    worker.add_model(text_model("a", delay=0.5))
    session = (await testbed.start()).session("s", principal="p", tools=[TEXT])
    copy = await testbed.add_worker(worker, drain=10)
    running = await session.submit(TEXT, HI, key="k")
    queued = await session.submit(TEXT, HI)
    with anyio.fail_after(10):
        while (await session.wait(running.call_id, 0)).state == "queued":
            await anyio.sleep(0.01)
    await copy.stop()
    assert (await session.wait(queued.call_id, 10)).error.code == "no-model"
    assert (await session.call(TEXT, HI, key="k")).output["text"] == "from a"


async def test_a_new_executor_does_not_deny_a_model_that_is_live(serve, testbed):
    session = await serve(text_model("a"))
    await testbed.core.stop()
    await testbed.add_core()
    assert (await session.call(TEXT, HI)).ok


async def test_an_unknown_spec_version_is_refused_by_the_worker_and_by_the_bus(testbed):
    with pytest.raises(toolbus.ModelSpecUnsupported, match="model-spec-version-unsupported"):
        toolbus.Worker("w").add_model(text_model("a", spec_version=2))
    await testbed.start()
    peer = subjects.Peer("worker", "w")
    future = RegisterModel(instance="i", spec=to_builtins(text_model("a").spec()) | {"spec_version": 2, "new": 1})
    async with open_link(testbed.server.credentials("worker"), "test", [peer]) as link:
        with pytest.raises(toolbus.RequestRejected) as refusal:
            await link.ask(peer, subjects.register("w", TEXT), future, Decoder(Done | Rejected), 10)
    assert refusal.value.code == "model-spec-version-unsupported"


def test_a_mistake_in_a_model_is_named_at_once():
    worker = toolbus.Worker("w")
    worker.add_model(text_model("a"))
    for model, message in [
        (text_model("a"), "already has the model acme/a"),
        (text_model("b", parameters=["temprature"]), "'temprature' is no parameter"),
        (text_model("b", tags="fast"), "not one text"),
        (Model(print, provider="p", model="m", capabilities=["chat"]), "chat"),
    ]:
        with pytest.raises(toolbus.ConfigError, match=message):
            worker.add_model(model)
    with pytest.raises(toolbus.ConfigError, match="model capability"):
        worker.add_tool(lambda i, c: 1, name=TEXT, description="d", effect="read", input_schema={"type": "object"})
