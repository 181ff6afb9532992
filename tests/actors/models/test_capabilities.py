import anyio
import pytest

from toolbus import Media, Model, ModelReply, Price, Span
from toolbus_actors.worker.context import control_of
from toolbus_actors.worker.models.texts import MODE_TEXTS, adapter_input
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.matching import check_input

TEXT, VISION, DRAW, SPEAK = "text-generation", "image-to-text", "text-to-image", "text-to-speech"
HEAR = "automatic-speech-recognition"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
JSON_MODE = ["response_format", "json_schema"]


def scripted(capability, *replies, name="m", **options):
    """A model that gives these replies in turn. `model.run.requests` holds what it was asked."""
    left = list(replies)

    async def run(request):
        run.requests.append(request)
        return left.pop(0) if len(left) > 1 else left[0]

    run.requests = []
    return Model(run, provider="acme", model=name, capabilities=[capability], **options)


async def artifact_events(bus, call_id):
    found = []
    with anyio.fail_after(10):
        async for event in bus.events(call_id=call_id):
            if event.type in ("call.succeeded", "call.failed"):
                return found
            found += [event.artifact] if event.type == "artifact.created" else []


async def test_usage_and_cost_are_given_only_when_known(serve):
    counted = ModelReply(text="a", input_tokens=1000, output_tokens=500, finish_reason="stop")
    half = ModelReply(text="a", input_tokens=1000, finish_reason="novel")
    price = Price(per_million_input_tokens=2, per_million_output_tokens=8)
    session = await serve(
        scripted(TEXT, counted, half, ModelReply(text="a", cost=0.5), name="priced", price=price),
        scripted(TEXT, counted, name="unpriced"),
    )
    whole, partial, reported = [(await session.call(TEXT, {"prompt": "p"}, model="priced")).output for _ in range(3)]
    assert whole.pop("latency_ms") >= 0
    assert whole == {
        "modality": "text",
        "provider": "acme",
        "model": "priced",
        "cost": pytest.approx(0.006),
        "text": "a",
        "finish_reason": "stop",
        "usage": {"input_tokens": 1000, "output_tokens": 500},
    }
    assert (partial["cost"], partial["finish_reason"], "usage" in partial) == (None, "other", False)
    assert reported["cost"] == 0.5
    assert (await session.call(TEXT, {"prompt": "p"}, model="unpriced")).output["cost"] is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"system": MODE_TEXTS["caption"]}),
        ({"mode": "judge"}, {"system": MODE_TEXTS["judge"]}),
        ({"mode": "judge", "system": "S"}, {"system": "S"}),
        ({"mode": "judge", "prompt": "P"}, {"prompt": "P"}),
        ({"system": "S", "prompt": "P"}, {"system": "S", "prompt": "P"}),
        ({"prompt": "P", "max_length": 9}, {"prompt": "P\n\nAnswer in at most 9 characters."}),
        ({"prompt": "P", "max_length": 9, "response_format": "json"}, {"prompt": "P", "response_format": "json"}),
    ],
)
def test_the_texts_for_a_vision_model(given, expected):
    assert adapter_input(VISION, given | {"references": {"source": ["x"]}}) == expected


async def test_images_keep_their_order_and_a_long_answer_is_not_cut(serve):
    model = scripted(VISION, ModelReply(text="x" * 50, finish_reason="length"))
    session = await serve(model)
    ids = [(await session.artifacts.put(PNG + bytes([n]))).id for n in range(3)]
    result = await session.call(VISION, {"max_length": 5, "references": {"source": ids[::-1]}})
    assert (result.output["text"], result.output["finish_reason"]) == ("x" * 50, "length")
    assert [media.data[-1] for media in model.run.requests[0].references["source"]] == [2, 1, 0]


async def test_a_reference_must_be_the_principals_own_artifact_of_the_right_kind_and_size(serve, tmp_path):
    model = scripted(VISION, ModelReply(text="seen"))
    session = await serve(model, max_reference_bytes=100)
    (tmp_path / "a.png").write_bytes(PNG)
    theirs = await serve.bus.session("chat", principal="bob", tools=[]).artifacts.put(PNG)
    small = (await session.artifacts.put(PNG)).id
    for ids, code in [
        ([theirs.id], "artifact-not-found"),
        ([str(tmp_path / "a.png")[-128:]], "artifact-not-found"),
        (["data:image/png;base64,AAAA"], "artifact-not-found"),
        ([(await session.artifacts.put(b"words")).id], "invalid-input"),
        ([small] * 3, "input-too-large"),
        ([], "invalid-input"),
    ]:
        assert (await session.call(VISION, {"references": {"source": ids}})).error.code == code
    assert model.run.requests == []
    assert (await serve.bus.models())[0].healthy


async def test_json_is_parsed_checked_and_written_again(serve):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    replies = [
        (ModelReply(text=' { "n" : 1 }\n'), '{"n":1}'),
        (ModelReply(text='```json\n{"n": 2}\n```'), '{"n":2}'),
        (ModelReply(text='{"n": "private words"}'), None),
        (ModelReply(text='{"n": 1}', finish_reason="length"), None),
        (ModelReply(text='{"n": 1, "n": 2}'), None),
        (ModelReply(text="Sure!"), None),
    ]
    model = scripted(TEXT, *(reply for reply, _ in replies), ModelReply(text="[1.0]"), parameters=JSON_MODE)
    spare = scripted(TEXT, ModelReply(text='{"n":0}'), name="spare", rank=1, parameters=JSON_MODE)
    session = await serve(model, spare)
    for _, expected in replies:
        result = await session.call(TEXT, {"prompt": "p", "response_format": "json", "json_schema": schema})
        assert result.output["text"] == expected if expected else result.error.code == "model-output-invalid"
        assert "private" not in str(result.error)
    assert (await session.call(TEXT, {"prompt": "p", "response_format": "json"})).output["text"] == "[1]"
    asked = len(model.run.requests)
    for bad in ({"type": "nothing"}, {"$ref": "#/missing"}, {"pattern": "("}):
        error = (await session.call(TEXT, {"prompt": "p", "json_schema": bad})).error
        assert (error.code, error.ran) == ("invalid-input", "no")
    assert (len(model.run.requests), spare.run.requests) == (asked, [])


async def test_the_inputs_options_go_under_the_adapters_key_and_win_key_by_key(serve):
    model = scripted(TEXT, ModelReply(text=""), input_options=["seed"], options_key="sdk")
    session = await serve(model)
    hosts = {"sdk": {"seed": 1, "user": "host"}, "acme": {"routing_name": True}, "other": {"x": 1}}
    assert (await session.call(TEXT, {"prompt": "p", "provider_options": {"seed": 2}}, provider_options=hosts)).ok
    assert model.run.requests[0].provider_options == {"seed": 2, "user": "host"}
    assert control_of(model.run.requests[0].ctx).job.provider_options == {"sdk": hosts["sdk"]}


async def test_the_input_may_set_only_the_options_that_the_host_has_listed(serve):
    closed = scripted(TEXT, ModelReply(text=""), name="closed", parameters=["provider_options"])
    listed = scripted(TEXT, ModelReply(text=""), name="listed", rank=1, input_options={"seed": None, "effort": ["low"]})
    session = await serve(closed, listed)
    for options in ({"n_predict": 60}, {"Seed": 1}, {"seed": 1, "base_url": "x"}, {"effort": "high"}, {"effort": {}}):
        error = (await session.call(TEXT, {"prompt": "p", "provider_options": options})).error
        assert (error.code, error.ran) == ("parameter-not-supported", "no")
    allowed = {"prompt": "p", "provider_options": {"seed": 1, "effort": "low"}}
    assert "input_options" in (await session.call(TEXT, allowed, model="closed")).error.message
    assert (await session.call(TEXT, allowed)).unwrap()["model"] == "listed"
    assert (closed.run.requests, len(listed.run.requests)) == ([], 1)


async def test_a_models_own_longest_reply_holds_where_the_call_sets_none(serve):
    model = scripted(TEXT, ModelReply(text=""), parameters=["max_output_tokens"], max_output_tokens=50)
    session = await serve(model)
    for given in ({}, {"max_output_tokens": 70}):
        assert (await session.call(TEXT, {"prompt": "p"} | given)).ok
    assert [request.input["max_output_tokens"] for request in model.run.requests] == [50, 70]


@pytest.mark.parametrize("url", ["http://127.0.0.1/a.wav", " S3://bucket/a.wav", "file:a.wav"])
def test_the_inputs_options_cannot_give_a_provider_a_url_to_fetch(url):
    with pytest.raises(InputProblem, match="a URL is not allowed"):
        check_input(SPEAK, {"provider_options": {"ref_audio": [url]}}, 1000)


async def test_a_vision_model_that_says_nothing_has_failed(serve):
    mute = scripted(VISION, ModelReply(text=" ", finish_reason="length"))
    session = await serve(mute, scripted(VISION, ModelReply(text="A square."), name="spare", rank=1))
    image = await session.artifacts.put(PNG)
    assert (await session.call(VISION, {"references": {"source": [image.id]}})).output["text"] == "A square."


async def test_produced_files_are_stored_in_order_with_one_event_each(serve):
    files = [Media(PNG + bytes([n])) for n in range(3)]
    session = await serve(scripted(DRAW, ModelReply(assets=files), parameters=["n"], price=Price(per_asset=0.04)))
    result = await session.call(DRAW, {"prompt": "p", "n": 3}, key="k")
    ids = result.output["assets"]
    assert [await session.artifacts.get(each) for each in ids] == [each.data for each in files]
    assert (await session.artifacts.info(ids[0])).media_type == "image/png"
    assert (result.output["modality"], result.output["cost"]) == ("image", pytest.approx(0.12))
    assert (await session.call(DRAW, {"prompt": "p", "n": 3}, key="k")).replayed
    assert await artifact_events(serve.bus, result.call_id) == ids
    assert (await session.call(DRAW, {"prompt": "p", "n": 4})).error.code == "model-output-invalid"


@pytest.mark.parametrize("assets", [[], [Media(b"")]])
async def test_a_reply_without_a_file_is_never_a_success(serve, assets):
    session = await serve(scripted(SPEAK, ModelReply(assets=assets)))
    assert (await session.call(SPEAK, {"text": "hi"})).error.code == "model-failed"


async def test_a_host_may_keep_the_files_itself(serve):
    shelf, bad_ids = {"ann/in": PNG}, []

    def mint(media, index, ctx):
        shelf[f"{ctx.principal}/{index}"] = media
        return bad_ids.pop() if index and bad_ids else f"{ctx.principal}/{index}"

    async def load(id, ctx):
        return shelf.get(id)

    model = scripted(DRAW, ModelReply(assets=[Media(PNG), Media(b"<svg/>", "image/svg+xml")]), slots=["reference"])
    session = await serve(model, hooks={"load_asset": load, "mint_asset": mint})
    result = await session.call(DRAW, {"prompt": "p", "references": {"reference": ["ann/in"]}})
    assert result.output["assets"] == await artifact_events(serve.bus, result.call_id) == ["ann/0", "ann/1"]
    assert shelf["ann/0"] == model.run.requests[0].references["reference"][0] == Media(PNG, "image/png")
    assert await session.artifacts.list() == []
    missing = await session.call(DRAW, {"prompt": "p", "references": {"reference": ["nothing"]}})
    assert missing.error.code == "artifact-not-found"
    unsupported = await session.call(DRAW, {"prompt": "p", "references": {"control": ["ann/in"]}})
    assert (unsupported.error.code, "'control'" in unsupported.error.message) == ("asset-slot-not-supported", True)
    for bad in ("", "x" * 129, None):
        bad_ids.append(bad)
        failed = await session.call(DRAW, {"prompt": "p"})
        assert (failed.error.code, await artifact_events(serve.bus, failed.call_id)) == ("asset-id-invalid", [])


async def test_a_transcript_has_its_times_and_may_be_subtitles(serve):
    heard = ModelReply(
        text="One <two>", segments=[Span("One", 0, 1.5), Span(" <two>", 3661, 3662.25)], audio_duration_ms=3_662_250
    )
    model = scripted(HEAR, heard, parameters=["timestamps"])
    session = await serve(model)
    source = {"references": {"source": [(await session.artifacts.put(b"\0sound", "audio/wav")).id]}}
    plain = (await session.call(HEAR, source | {"timestamps": "segment"})).output
    assert (plain["segments"][0], plain["audio_duration_ms"]) == ({"text": "One", "start": 0, "end": 1.5}, 3_662_250)
    srt = (await session.call(HEAR, source | {"format": "srt"})).output["text"]
    assert srt == "1\n00:00:00,000 --> 00:00:01,500\nOne\n\n2\n01:01:01,000 --> 01:01:02,250\n<two>\n"
    assert model.run.requests[1].input == {"timestamps": "segment"}
    vtt = (await session.call(HEAR, source | {"format": "vtt"})).output["text"]
    assert vtt.startswith("WEBVTT\n\n1\n00:00:00.000 --> ") and vtt.endswith("&lt;two&gt;\n")
    assert (await session.call(HEAR, source | {"timestamps": "word"})).error.code == "model-output-invalid"
