"""What a plain NATS client with real credentials may send by mistake. No actor dies, stalls or logs an error."""

import itertools
import json
import logging
from contextlib import asynccontextmanager

import pytest

from tests.actors.shop import CountingShop
from tests.kit import until
from tests.toolbus.deploy.plain_nats import connect, settle
from toolbus.testing import open_testbed
from toolbus_contracts import subjects

CALL = "toolbus.app.default.call"
REQUEST = "toolbus.operator.dev.request"
WORK = "toolbus.worker.plain.work"
REGISTER = "toolbus.worker.plain.register.tool"
LISTEN = "toolbus.worker.plain.listen.tool"
ARTIFACTS = "toolbus.app.default.artifacts"
NO_ARTIFACT = "art_" + "0" * 32
SPEC = {"name": "tool", "description": "Do.", "effect": "read", "input_schema": {"type": "object"}}
NO_CALL = "0000000000001" + "0" * 8

CALL_REQUEST = {"type": "CallRequest", "request_id": "r", "principal": "p", "session": "s", "scope": ["lookup"]}
CALL_REQUEST |= {"tool": "lookup", "key": "k", "input": {"order_id": "A-1"}}
WAIT = {"type": "Wait", "call_id": NO_CALL}
HELLO = {"type": "Hello", "instance": "i", "concurrency": 1}
SUBSCRIBE = {"type": "Subscribe", "handler": "h", "types": ["call.failed"]}
DESCRIBE = {"type": "DescribeArtifact", "id": NO_ARTIFACT}
DOORS = {
    CALL: CALL_REQUEST,
    "toolbus.app.default.request": WAIT,
    "toolbus.approver.default.request": WAIT,
    REQUEST: WAIT,
    WORK: HELLO,
    REGISTER: {"type": "Register", "instance": "i", "spec": SPEC},
    LISTEN: SUBSCRIBE,
    ARTIFACTS: DESCRIBE,
    "toolbus.operator.dev.artifacts": DESCRIBE,
    "toolbus.worker.plain.artifacts": DESCRIBE,
}
GARBAGE = [
    b"",
    b"hello",
    b"\xff\xfe{\x00}\x00",
    b"null",
    b"[]",
    b"{}",
    b'{"type":"Done"}',
    b"[" * 500_000,
    b"x" * 2**20,
]
NUMBERS = itertools.count()


class Plain:
    def __init__(self, connections):
        self.connections = connections

    def sender(self, subject):
        _, role, name, *_ = subject.split(".")
        connection = self.connections[role if role in ("worker", "core") else "app"]
        return connection, f"toolbus.inbox.{role}.{'core' if role == 'core' else name}.n{next(NUMBERS)}"

    @asynccontextmanager
    async def sent(self, subject, message):
        connection, reply = self.sender(subject)
        answers = await connection.subscribe(reply)
        await connection.publish(
            subject, message if isinstance(message, bytes) else json.dumps(message).encode(), reply
        )
        yield answers
        await answers.unsubscribe()

    async def ask(self, subject, message):
        async with self.sent(subject, message) as answers:
            while (answer := json.loads((await answers.next_msg(10)).data))["type"] == "Pending":
                pass
            return answer


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        shop, credentials = CountingShop(), testbed.server.credentials
        bus = await testbed.start(shop.worker)
        async with (
            connect(credentials("app")) as app,
            connect(credentials("worker")) as worker,
            connect(credentials("core")) as core,
        ):
            yield bus, shop, Plain({"app": app, "worker": worker, "core": core})


@pytest.fixture
async def plain(shared, caplog):
    bus, shop, plain = shared
    leader = (await bus.status()).executor
    yield plain
    for connection in plain.connections.values():
        await settle(connection)
    assert (await shop.session(bus).call("refund", {"order_id": "A-1"}, timeout=20)).ok
    assert (await bus.status()).executor == leader
    records = caplog.get_records("call") + caplog.records
    assert [record.getMessage() for record in records if record.levelno >= logging.ERROR] == []


def call(**changes):
    return CALL_REQUEST | {"request_id": f"r{next(NUMBERS)}", "key": f"k{next(NUMBERS)}"} | changes


async def test_a_plain_client_can_make_a_call(plain):
    answer = await plain.ask(CALL, call())
    assert (answer["type"], answer["state"], answer["output"]) == ("CallResult", "succeeded", {"order_id": "A-1"})


@pytest.mark.parametrize("subject", DOORS)
async def test_what_is_no_message_of_this_version_is_rejected(plain, subject):
    good = DOORS[subject]
    changed = [good | {"v": 2}, good | {"app": "another"}, good | {"type": "Routed"}, json.dumps(good).encode()[:-1]]
    for message in GARBAGE + changed:
        answer = await plain.ask(subject, message)
        assert (answer["type"], answer["code"]) == ("Rejected", "bad-request")


async def test_garbage_on_the_subjects_between_actors_is_dropped(plain, shared):
    (instance,) = [each.instance for each in (await shared[0].status()).workers if each.worker == "shop"]
    inner = [value for value in vars(subjects).values() if isinstance(value, str) and value.startswith("toolbus.core.")]
    inner.remove(subjects.JOURNAL)
    inner += [subjects.orders("shop", instance), subjects.presence("shop"), subjects.ping("router")]
    core = plain.connections["core"]
    for subject, data, reply in itertools.product(inner, GARBAGE[:-1], ("", "toolbus.inbox.core.core.x")):
        await core.publish(subject, data, reply)


@pytest.mark.parametrize(
    ("input", "code"),
    [
        ('{"order_id":"A","order_id":"B"}', "invalid-input"),
        ('{"order_id":{"a":1,"a":1000}}', "invalid-input"),
        ('{"order_id":1e999}', "invalid-input"),
        ('{"order_id":%s}' % ("9" * 5000), "invalid-input"),
        ("[]", "invalid-input"),
        ('{"order_id":"%s"}' % ("x" * 1_000_000), "input-too-large"),
        ('{"order_id":%s}' % ("[" * 64 + "]" * 64), "input-too-large"),
        # These break the message that holds them.
        ('{"order_id":NaN}', "bad-request"),
        ('{"order_id":"\\ud800"}', "bad-request"),
        ("[" * 100_000 + "]" * 100_000, "bad-request"),
    ],
    ids=lambda value: value[:30],
)
async def test_bad_input_gets_its_code_without_the_clients_help(plain, input, code):
    answer = await plain.ask(CALL, json.dumps(call(input="HERE")).replace('"HERE"', input).encode())
    assert answer.get("error", answer)["code"] == code


async def test_input_that_is_not_utf8_is_refused(plain):
    answer = await plain.ask(CALL, json.dumps(call()).encode().replace(b"A-1", b"\xff"))
    assert answer.get("error", answer)["code"] in ("invalid-input", "bad-request")


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (CALL, call(claims="HERE")),
        (CALL, call(input="HERE")),
        (CALL, call(choice={"provider_options": {"acme": "HERE"}})),
        (REGISTER, DOORS[REGISTER] | {"spec": SPEC | {"input_schema": "HERE"}}),
        (REQUEST, {"type": "Resolve", "call_id": NO_CALL, "state": "succeeded", "by": "ops", "output": "HERE"}),
    ],
    ids=["claims", "input", "options", "schema", "output"],
)
async def test_nesting_that_only_just_fits_the_stack_is_refused(plain, subject, message):
    # A value that the first actor can decode may be too deep for the next.
    for depth in [101, *range(900, 1000)]:
        nested = '{"a":' * depth + "1" + "}" * depth
        answer = await plain.ask(subject, json.dumps(message).replace('"HERE"', nested).encode())
        assert (answer.get("error") or answer).get("code") in ("input-too-large", "bad-request", "call-not-found")


ODD = [None, True, 0, -1, 0.5, 2**63, 2**64, 10**30, 1e308, 1e-300, "", "\0", "*", "a.>", "a b\r\n", "'%_", "注文"]
ODD += ["9" * 18, "x" * 512, "x" * 100_000, [], [""], ["\0"], [2**63, 2**63], {}, {"a": 10**30}]
JOB_FIELDS = {"progress": [], "results": [], "obeyed": None, "held": [], "draining": False}
FILTERS = {"app": None, "principal": None, "session": None, "tool": None}
TAKE = {"type": "TakeEvents", "instance": "i", "handler": "h", "room": 0, "handled": [], "held": []}
OPTIONS = ("send", "claims", "provenance", "component", "timeout", "start_within", "max_output_bytes", "traceparent")
OWNER = {"principal": "p", "run": ...}
MESSAGES = [
    (CALL, CALL_REQUEST | dict.fromkeys(OPTIONS, ...) | {"unsendable": ...}),
    (REQUEST, WAIT | {"principal": None}),
    (REQUEST, {"type": "Decide", "call_id": NO_CALL, "approve": True, "by": "ops"}),
    (REQUEST, {"type": "Abandon", "request_id": "r", "principal": "p", "session": "s", "tool": "t", "key": "k"}),
    (REQUEST, {"type": "ReadEvents", "after": None, "call_id": None, "types": []} | FILTERS),
    (REQUEST, {"type": "ListCalls", "state": None, "before": None, "limit": 1} | FILTERS),
    (REQUEST, {"type": "ListTools", "names": None, "after": ""}),
    (REQUEST, {"type": "ReadHistory", "call_id": NO_CALL, "skip": 0}),
    (REQUEST, {"type": "ReadActivity", "period": "15m", "tool": None}),
    (REQUEST, {"type": "ReadTotals", "after": None}),
    (REQUEST, {"type": "RetireTool", "tool": "t"}),
    (REQUEST, {"type": "RetireHandler", "worker": "w", "handler": "h"}),
    (ARTIFACTS, DESCRIBE | OWNER),
    ("toolbus.worker.plain.artifacts", DESCRIBE | {"principal": ..., "run": f"{NO_CALL}.1"}),
    (ARTIFACTS, {"type": "OpenUpload", "upload": "u", "size": 0, "again": False} | OWNER),
    (ARTIFACTS, {"type": "AbortUpload", "upload": "u"} | OWNER),
    ("toolbus.operator.dev.artifacts", {"type": "ListArtifacts", "app": None, "before": None, "limit": 1} | OWNER),
    (ARTIFACTS, {"type": "DeleteArtifact", "id": NO_ARTIFACT, "force": False, "request_id": "r"} | OWNER),
    (WORK, HELLO | {"host": ""}),
    (WORK, {"type": "Beat", "instance": "i"}),
    (WORK, {"type": "Goodbye", "instance": "i", "held": []}),
    (WORK, SUBSCRIBE),
    (WORK, TAKE),
    (LISTEN, {"type": "FetchResult", "call_id": NO_CALL}),
]


def with_odd_values(message):
    """`...` marks a field that is left out unless it is the odd one."""
    base = {name: value for name, value in message.items() if value is not ...}
    return [base | {name: value} for name in message.keys() - {"type"} for value in ODD]


@pytest.mark.parametrize(("subject", "message"), MESSAGES, ids=[message["type"] for _, message in MESSAGES])
async def test_any_value_in_any_field_is_answered(plain, subject, message):
    for changed in with_odd_values(message):
        if subject == CALL:
            changed |= {name: call()[name] for name in ("request_id", "key") if changed[name] == message[name]}
        # This one is valid, and waits for events that are far off.
        if changed.get("after") != "9" * 18:
            assert "type" in await plain.ask(subject, changed)


async def test_any_value_in_a_report_or_a_tools_definition_is_survived(plain):
    spec = SPEC | dict.fromkeys(("output_schema", "timeout", "lane", "once"), ...)
    schemas = with_odd_values({"type": "object"} | dict.fromkeys(("$ref", "properties", "$schema", "allOf"), ...))
    for changed in with_odd_values(spec) + [SPEC | {"input_schema": schema} for schema in schemas]:
        assert "type" in await plain.ask(REGISTER, DOORS[REGISTER] | {"spec": changed})
    reports = with_odd_values({"type": "Report", "instance": "i", "clock": 1} | JOB_FIELDS)
    for result in with_odd_values({"run": f"{NO_CALL}.1", "ended": "returned", "output": None}):
        reports.append({"type": "Report", "instance": "i", "clock": 1, "results": [result]})
    for report in reports:
        await plain.connections["worker"].publish(WORK, json.dumps(report).encode())


@pytest.mark.parametrize("kind", ["Register", "RegisterModel"])
async def test_a_definition_nested_about_as_deep_as_can_be_decoded_is_rejected(plain, kind):
    for depth in (300, 500, *range(880, 1000, 8)):
        spec = json.dumps(SPEC | {"input_schema": {"default": "DEEP"}}).replace('"DEEP"', "[" * depth + "]" * depth)
        answer = await plain.ask(REGISTER, f'{{"type":"{kind}","instance":"i","spec":{spec}}}'.encode())
        assert answer["type"] == "Rejected"


async def test_bad_steps_of_an_upload_or_download_are_answered_and_harm_no_stored_file(plain, shared):
    files = shared[0].session("s", principal="p", tools=[]).artifacts
    stored = await files.put(b"kept", media_type="text/plain")
    opening = {"type": "OpenUpload", "upload": "steps", "principal": "p"}
    store = f"{ARTIFACTS}-{(await plain.ask(ARTIFACTS, opening))['store']}"
    for message in GARBAGE:
        assert (await plain.ask(store, message))["code"] == "bad-request"
    finish = {"type": "FinishUpload", "upload": "steps", "media_type": "a/b", "size": 1, "sha256": "0" * 64} | OWNER
    chunks = [
        json.dumps(each).encode() for each in with_odd_values({"type": "PutChunk", "upload": "steps", "index": 0})
    ]
    for message in [*(head + b"\nx" for head in chunks), *with_odd_values(finish)]:
        await plain.ask(ARTIFACTS, opening)
        assert (await plain.ask(store, message))["type"] != "ArtifactFound"
    for message in with_odd_values({"type": "ReadChunk", "id": stored.id, "index": 0} | OWNER):
        async with plain.sent(ARTIFACTS, message) as answers:
            own = message["principal"] in ("p", None) and (message["id"], repr(message["index"])) == (stored.id, "0")
            assert own or (await answers.next_msg(10)).data != b"kept"
    assert await files.get(stored.id) == b"kept"


async def test_a_call_with_no_reply_address_or_with_anothers_is_not_made(plain, shared):
    bus = shared[0]
    heard = await plain.connections["core"].subscribe("toolbus.inbox.app.other.>")
    for reply in ("", "toolbus.inbox.app.other.x", "toolbus.inbox.app.default", "toolbus.inbox.app.default.注文"):
        for message in (call(session="astray"), {}):
            await plain.connections["app"].publish(CALL, json.dumps(message).encode(), reply)
    assert (await plain.ask(CALL, call(session="astray")))["state"] == "succeeded"
    await settle(plain.connections["core"])
    assert (len(await bus.calls(session="astray")), heard.pending_msgs) == (1, 0)


async def test_a_worker_whose_output_is_not_strict_json_fails_the_call(plain, shared):
    bus, _, _ = shared
    connection, work = plain.connections["worker"], "toolbus.worker.sloppy.work"
    outputs = ['{"a":1,"a":2}', "1e999", "[" * 65 + "]" * 65]

    async def obey(message):
        jobs = json.loads(message.data).get("jobs", [])
        results = ",".join(f'{{"run":"{job["run"]}","ended":"returned","output":{outputs.pop()}}}' for job in jobs)
        await connection.publish(work, f'{{"type":"Report","instance":"i","clock":0,"results":[{results}]}}'.encode())

    await connection.subscribe(subjects.orders("sloppy", "i"), cb=obey)
    await plain.ask(work, HELLO)
    await plain.ask("toolbus.worker.sloppy.register.sloppy", DOORS[REGISTER] | {"spec": SPEC | {"name": "sloppy"}})
    await until(lambda: bus.tools(["sloppy"]))
    for _ in range(len(outputs)):
        result = await bus.session("s", principal="p", tools=["sloppy"]).call("sloppy")
        assert result.error.code == "invalid-output"
