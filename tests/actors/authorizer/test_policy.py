"""The default policy, policy files with their conditions, and policy functions."""

import asyncio
import json
import sys
import time

import anyio
import msgspec
import pytest

import toolbus
from tests.kit import together, until
from toolbus_actors.authorizer.policy import load_policy
from toolbus_contracts.policy import Question

LIMIT = """# Large refunds: für die Buchhaltung.
[[rule]]
tools = ["refund"]
when = "input.cents > 10000"
decision = "ask"

[[rule]]
tools = ["*"]
decision = "allow"
"""


def question(tool="refund", effect="write", input=None, **fields):
    data = msgspec.Raw(json.dumps({"cents": 1} if input is None else input).encode())
    return Question(app="web", principal="ann", session="chat", tool=tool, effect=effect, input=data, **fields)


def rule(tools="*", decision="allow", **keys):
    table = {"tools": tools.split(), "decision": decision} | keys
    return "[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def load(source, **settings):
    return load_policy(source, toolbus.Settings(**settings))


async def answer(policy, *arguments, **fields):
    verdict = await policy.decide(question(*arguments, **fields))
    return f"ask {verdict.approver}" if verdict.decision == "ask" else verdict.decision


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "policy.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "policy.toml"

    return save


async def test_by_default_only_a_destructive_call_or_the_callers_wish_asks():
    answers = [await answer(load(None), effect=effect) for effect in ("read", "write", "destructive")]
    assert answers == ["allow", "allow", "ask principal"]
    assert await answer(load(None), needs_approval=True) == "ask principal"


async def test_the_first_matching_rule_decides_and_no_match_denies(saved):
    rules = rule("refund_all", "deny") + rule("refund* get_?", "ask", approver="principal") + rule("refund mail")
    policy = load(saved(rules))
    answers = [await answer(policy, tool) for tool in ("refund_all", "refund", "get_a", "mail", "mail_all", "a_mail")]
    assert answers == ["deny", "ask principal", "ask principal", "allow", "deny", "deny"]
    steps, verdict = policy.explain(question("mail"))
    assert ([step.matched for step in steps], verdict.rule) == ([False, False, True], "policy.toml rule 3")


async def test_only_a_rule_that_names_a_destructive_tool_allows_it(saved):
    policy = load(saved(rule("erase_draft erase_*") + rule("*")))
    answers = [await answer(policy, tool, "destructive") for tool in ("erase_draft", "erase_all", "wipe")]
    assert answers == ["allow", "ask principal", "ask principal"]


async def test_needs_approval_can_only_tighten(saved):
    policy = load(saved(rule("a") + rule("b", "ask") + rule("c", "deny")))
    answers = [await answer(policy, tool, needs_approval=True) for tool in "abc"]
    assert answers == ["ask principal", "ask operator", "deny"]


async def test_a_guard_that_misses_its_tool_only_by_letter_case_lets_nothing_through(saved):
    policy = load(saved(rule("Refund ERASE_*", "deny") + rule("*")))
    for tool in ("refund", "erase_all"):
        verdict = await policy.decide(question(tool))
        assert (verdict.decision, "letter case" in verdict.detail) == ("error", True)
    assert await answer(policy, "lookup") == "allow"
    assert await answer(load(saved(rule("Refund", "deny") + rule("refund")))) == "allow"


INPUT = {"cents": 500, "price": 19.5, "big": 2**53 + 1, "to": "Ann@Example.org", "lines": [{"n": 1}, {"n": 4}]}


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("input.cents > 499 && input.cents < 500.5", "allow"),
        ("input.cents == 500.0 && input.price > 19", "allow"),
        ("input.cents > 500", "deny"),
        ("input.big == 9007199254740992", "deny"),
        ("input['cents'] == 500 && size(input) == 5", "allow"),
        ("input.lines.exists(line, line.n > 3)", "allow"),
        ("input.to.lowerAscii().endsWith('@example.org')", "allow"),
        ("has(input.coupon) && input.coupon == 'x'", "deny"),
        ("'cents' in input && has(input.cents)", "allow"),
        ("app == 'web' && principal == 'ann' && session == 'chat' && tool == 'refund' && effect == 'write'", "allow"),
        ("'clerk' in claims.roles && !needs_approval && component == null", "allow"),
        ("provenance.model == 'm-1' && provenance.provider == null", "allow"),
        ("input.coupon == 'x'", "error"),
        ("input.to > 5", "error"),
        ("input.cents", "error"),
        ("input.cents / 0 == 1", "error"),
        ("input.lines[9].n == 1", "error"),
    ],
)
async def test_a_condition_sees_the_call_and_one_that_fails_lets_nothing_through(saved, when, expected):
    fields = {"input": INPUT, "claims": {"roles": ["clerk"]}, "provenance": toolbus.Provenance(model="m-1")}
    assert await answer(load(saved(rule(when=when))), **fields) == expected
    if expected == "error":
        assert await answer(load(saved(rule("*", "deny", when=when) + rule())), **fields) == "error"


@pytest.mark.parametrize("cents", [10001, 10000.5, 2**63, 2**64, 10**40, 1e300, "20000", None, [20000], True])
async def test_no_value_slips_under_a_limit(saved, cents):
    assert await answer(load(saved(LIMIT)), input={"cents": cents}) in ("ask operator", "error")


@pytest.mark.parametrize(
    "content",
    [
        LIMIT.replace("\n", "\r\n").encode("utf-8-sig"),
        LIMIT.replace("\n", " \t\n\n").rstrip(),
        LIMIT.replace('"ask"', '" Ask"').replace('"allow"', '"ALLOW"'),
    ],
    ids=["windows", "padded", "capitals"],
)
async def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, content):
    policy = load(saved(content))
    assert [await answer(policy, input={"cents": cents}) for cents in (10000, 10001)] == ["allow", "ask operator"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("", "has no [[rule]]"),
        (LIMIT.encode("utf-16"), "is not UTF-8"),
        (LIMIT.encode("cp1252"), "is not UTF-8"),
        (LIMIT.replace('"ask"', "ask"), "not valid TOML: Invalid value (at line 5"),
        (LIMIT.replace("[[rule]]", "[[rules]]"), "unknown key 'rules'"),
        (rule().replace("[[rule]]", "[rule]"), "double brackets"),
        (LIMIT.replace("when", "if"), "rule 1: unknown key 'if'"),
        (LIMIT.replace('["*"]', '"*"'), "rule 2: tools must be a list"),
        (LIMIT.replace('"refund"', '"refund, mail"'), "can match no tool"),
        (rule(decision="yes"), 'decision must be "allow" or "ask" or "deny"'),
        (rule(approver="principal"), "approver goes only with"),
        (rule(decision="ask", approver="boss"), "approver must be"),
        (rule(when=True), "CEL expression in quotes"),
        (rule(when="input.cents >"), "not valid CEL"),
        (rule(when="cents > 1"), "unknown variable 'cents'"),
        (rule(when="len(input.to) > 1"), "unknown function 'len'"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_stops_the_start_with_one_line_that_names_the_cause(saved, content, says):
    with pytest.raises(toolbus.ConfigError, match=r"^[^\n]*policy\.toml[^\n]*$") as raised:
        load(saved(content))
    assert says in str(raised.value)


@pytest.mark.logs_error("The last good policy stays")
async def test_an_edit_that_names_a_function_whose_file_exits_leaves_the_last_good_policy(saved, caplog, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    file = saved(rule())
    policy = load(file)
    file.with_name("needs_a_key.py").write_text("raise SystemExit('Set RISK_KEY.')")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(policy.watch)
        saved('function = "needs_a_key.py:decide"')
        await until(lambda: "cannot be loaded: SystemExit: Set RISK_KEY." in caplog.text)
        tasks.cancel_scope.cancel()
    assert await answer(policy) == "allow"


@pytest.mark.logs_error("The last good policy stays")
async def test_an_edit_takes_effect_and_a_broken_or_missing_file_leaves_the_last_good_one(saved, caplog):
    policy = load(saved(rule()))

    async def denies():
        return await answer(policy) == "deny"

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(policy.watch)
        file = saved("[[rule")
        await until(lambda: "not valid TOML" in caplog.text)
        file.unlink()
        await until(lambda: "cannot be read" in caplog.text)
        assert await answer(policy) == "allow"
        saved(rule(decision="deny"))
        await until(denies)
        tasks.cancel_scope.cancel()
    assert caplog.text.count("The last good policy stays in force.") == 2


@pytest.mark.parametrize(
    ("returned", "expected"),
    [("allow", "allow"), ("deny", "deny"), ("ask", "ask operator"), (toolbus.Ask("principal"), "ask principal")]
    + [(wrong, "error") for wrong in (True, None, "yes", ["allow"])],
)
async def test_a_plain_or_async_function_decides_and_any_other_answer_is_an_error(returned, expected):
    async def awaited(request):
        return returned

    for function in (awaited, lambda request: returned, lambda request: awaited(request)):
        assert await answer(load(function)) == expected


@pytest.mark.parametrize("error", [KeyError("role"), SystemExit(1), asyncio.CancelledError(), ValueError("\ud800")])
async def test_a_function_that_raises_lets_nothing_through(error):
    async def decide(request):
        raise error

    verdict = await load(decide).decide(question())
    assert (verdict.decision, type(error).__name__ in verdict.detail) == ("error", True)
    assert msgspec.json.encode(verdict)


async def test_a_function_that_hangs_is_an_error_at_its_timeout():
    async def hangs(request):
        await anyio.sleep_forever()

    policies = [load(each, policy_timeout=0.05) for each in (hangs, lambda request: time.sleep(1) or "allow")]
    assert await together(*map(answer, policies)) == ["error", "error"]


async def test_a_function_cannot_change_the_call():
    def meddle(request):
        request.input["cents"] = 2
        request.claims["roles"].append("admin")
        return "allow"

    asked = question(claims={"roles": []})
    assert (await load(meddle).decide(asked)).decision == "allow"
    assert asked == question(claims={"roles": []})


async def test_a_function_is_loaded_from_a_file_or_named_as_unusable(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    file = tmp_path / "rules.py"
    file.write_text("def decide(request):\r\n    return 'deny'\r\ndef none():\r\n    pass\r\n", "utf-8-sig")
    assert await answer(load(f"{file}:decide")) == "deny"
    for source, says in [
        (file, "Name the policy's function too"),
        (f"{file}:gone", "cannot be loaded: AttributeError"),
        (f"{file}:none", "must take one argument"),
        (tmp_path / "absent.toml", "cannot be read"),
        ("", "A policy is a TOML file"),
    ]:
        with pytest.raises(toolbus.ConfigError, match=says):
            load(source)
