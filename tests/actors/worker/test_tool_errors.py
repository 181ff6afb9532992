from dataclasses import dataclass

import anyio

import toolbus
from tests.actors.shop import outcome


class Busy(toolbus.ToolError):
    code = "busy"
    retryable = True


@dataclass
class TooMuch(toolbus.ToolError):
    paid: int

    def __str__(self):
        return f"Only {self.paid} was paid."


@dataclass
class Numbered(toolbus.ToolError):
    code: int


def leave(output):
    raise SystemExit


async def test_a_subclass_of_tool_error_keeps_its_code_and_a_broken_one_fails_only_its_call(testbed):
    worker, errors = toolbus.Worker("shop"), [Busy("Later."), TooMuch(5), Numbered(404)]

    @worker.tool(effect="write", model_output=leave)
    def pay() -> None:
        """Raise the next error."""
        if errors:
            raise errors.pop(0)

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["pay"])
    with anyio.fail_after(60):
        busy, too_much, numbered, left = [await session.call("pay") for _ in range(4)]
    assert outcome(busy) == ("failed", "busy", "yes", True)
    assert (too_much.error.code, too_much.error.message) == ("tool-error", "Only 5 was paid.")
    assert (numbered.error.code, left.error.code) == ("tool-failed", "invalid-output")
