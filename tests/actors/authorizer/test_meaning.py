"""A policy file means what its author wrote, or lets nothing through."""

from dataclasses import dataclass
from decimal import Decimal

import pytest
from anyio.to_thread import run_sync

import toolbus
from tests.actors.authorizer.test_policy import rule
from tests.kit import until
from tests.toolbus.cli.processes import Shell
from toolbus.policy_review.flaws import flaws
from toolbus_actors.authorizer.misspellings import resembles
from toolbus_actors.authorizer.rules import Rules

TOOLS = ["split", "book", "refund_order", "cancel_order", "get_note", "set_note", "get_notes"]


@dataclass
class Line:
    price: float
    count: int = 1


def shop():
    worker = toolbus.Worker("shop")

    @worker.tool(effect="write")
    def split(amount: float, paid: float = 100, fee: Decimal | None = None, lines: list[Line] = (), at: str = ""):
        """Split a bill."""

    for name in TOOLS[1:-1]:
        worker.add_tool(lambda input, ctx: None, name=name, description="Do.", effect="write", input_schema=True)
    return worker


POLICY = (
    rule("split", "ask", when="input.amount / input.paid > 0.5")
    + rule("split", "deny", when="input.fee != null && input.fee * 1.2 > 10")
    + rule("split", "deny", when="input.lines.exists(line, line.price / 4.0 > 2 && line.count % 2 == 1)")
    + rule("book", "deny", when="timestamp(input.at).getHours() < 6")
    + rule("refund_ordr", "ask")
    + rule("cancle_order", "ask", when="input.cents > 100")
    + rule("cancel_order")
    + rule("set_note get_notes", "deny")
    + rule("*")
)


@pytest.fixture(scope="module")
async def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meaning")
    (folder / "policy.toml").write_text(POLICY)
    async with toolbus.local(shop(), policy=folder / "policy.toml", dir=folder / ".toolbus") as bus:
        yield bus, bus.session("chat", principal="ann", tools=TOOLS), folder


async def outcome(session, tool, input):
    result = await session.call(tool, input)
    return result.error.code if result.error else result.state


@pytest.mark.parametrize(
    ("tool", "input", "expected"),
    [
        ("split", {"amount": 90.0, "paid": 100.0}, "awaiting-approval"),
        ("split", {"amount": 90}, "awaiting-approval"),
        ("split", {"amount": 50, "fee": "8"}, "succeeded"),
        ("split", {"amount": 1, "fee": 10.0}, "policy-denied"),
        ("split", {"amount": 1, "lines": [{"price": 8}, {"price": 9}]}, "policy-denied"),
        ("split", {"amount": 1, "lines": [{"price": 8}] * 500 + [{"price": 9}]}, "policy-denied"),
        ("split", {"amount": 10**400}, "policy-error"),
        ("book", {"at": "2030-05-01T12:00:00+09:00"}, "policy-denied"),
        ("book", {"at": "2030-05-01T03:00:00-09:00"}, "succeeded"),
        ("refund_order", {}, "policy-error"),
        ("cancel_order", {"cents": 500}, "policy-error"),
    ],
)
async def test_numbers_times_and_misspelt_names_let_nothing_slip(scene, tool, input, expected):
    assert await outcome(scene[1], tool, input) == expected


async def test_an_approved_call_is_judged_again_with_its_doubles(scene):
    bus, session, _ = scene
    parked = await session.call("split", {"amount": 90, "fee": 1})
    await bus.approve(parked.call_id, by="dana")
    assert (await bus.wait(parked.call_id)).ok


async def test_a_name_is_no_slip_once_a_tool_has_it(testbed, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    bus = await testbed.start(shop(), policy=tmp_path / "policy.toml")
    session = bus.session("chat", principal="ann", tools=TOOLS)
    refused = await session.call("get_note")
    assert "'get_notes', which fits no tool" in (await bus.history(refused.call_id)).records[0].detail
    later = toolbus.Worker("later")
    later.add_tool(lambda input, ctx: None, name="get_notes", description="Do.", effect="read", input_schema={})
    await testbed.add_worker(later)

    async def runs():
        return (await session.call("get_note")).ok

    await until(runs)


def test_what_counts_as_a_slip():
    slips = "refund_ordr refnud_order refund_orders Refund_Order refund-order refundOrder order_refund refnd_* *_ordre"
    assert [name for name in slips.split() if not resembles(name, "refund_order")] == []
    assert [name for name in ["refund", "record_order", "get_*", "rename_*"] if resembles(name, "refund_order")] == []
    assert not resembles("pay", "say")


@pytest.mark.parametrize(
    ("when", "says"),
    [
        ("input.amount * 2 > 10", "`*` does not take (double, int); CEL does no arithmetic"),
        ("input.lines.exists(line, line.price * line.count > 10)", "`*` does not take (double, int)"),
        ("input.at > 5", "`>` does not take (string, int)"),
        ("input.amount == '5'", "`==` does not take (double, string)"),
        ("input.fee.startsWith('1')", "`startsWith` does not take"),
        ("has(input.amuont) && input.amuont > 1", "no field 'amuont'; did you mean 'amount'?"),
        ("input.lines.all(line, line.cost > 1)", "no field 'cost'"),
        ("input.amount > 1 && input.fee != null && input.fee in [1, 2] && size(input.lines) > 0.5", None),
        ("'at' in input && input['at'] == '' && size(input) > 1 && has(input.lines[0].count)", None),
        ("sum(input.lines.map(line, line.price * double(line.count))) > 100 && claims.a.b == 1", None),
    ],
)
def test_a_rule_that_cannot_work_on_its_tools_types_is_found(when, says):
    tools = {name: tool.spec for name, tool in shop().tools.items()}
    found = [flaw.why for flaw in flaws(Rules(rule("split", "ask", when=when).encode(), "policy.toml"), tools)]
    assert [says in why for why in found] == ([True] if says else []), found


async def test_policy_check_uses_the_types_and_names_of_the_bus(scene):
    with Shell(scene[2]) as shell:
        (shell.folder / "wrong.toml").write_text(rule("split", "ask", when="input.amount * 2 > 10"))

        async def said(*arguments, code):
            return (await run_sync(lambda: shell.run("policy", "check", *arguments, code=code))).stdout

        assert "wrong.toml rule 1 cannot work on split" in await said("wrong.toml", code=1)
        assert "ask the operator" in await said("policy.toml", "split", '{"amount": 90}', code=4)
        assert "error: policy.toml rule 5" in await said("policy.toml", "refund_order", code=1)
