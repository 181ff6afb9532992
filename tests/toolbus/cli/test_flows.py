from tests.kit import block_until
from tests.toolbus.cli.processes import Shell

FLOWS = '''
import os

@worker.flow(effect="write", tools=["erase"])
async def clean(flow: toolbus.Flow) -> str:
    """Clean up."""
    return (await flow.call("erase", {"name": "draft"})).unwrap()

@worker.flow(effect="write", tools=["pay", "clean"])
async def order(flow: toolbus.Flow) -> str:
    """Order."""
    await flow.call("pay", {"name": os.environ["PAYEE"]})
    city = await flow.wait("city", str, prompt="Where to?")
    await flow.call("clean")
    return city
'''


def start_paying_ada(shell, folder):
    with (folder / "shop.py").open("a") as file:
        file.write(FLOWS)
    shell.start("dev")
    return shell.start("worker", "shop.py", PAYEE="ada")


def test_an_operator_follows_a_flow_through_a_signal_a_pause_and_an_approval(tmp_path):
    with Shell(tmp_path) as shell:
        first = start_paying_ada(shell, tmp_path)
        said = shell.run("call", "order", code=4).stderr
        call_id = said.split()[0]
        assert f"Where to? To send it: toolbus signal {call_id} city VALUE" in said
        assert "another type" in shell.error("signal", call_id, "city", "7", code=6)

        shell.stop(first)
        shell.start("worker", "shop.py", PAYEE="bob")
        assert "flow-diverged" in shell.run("signal", call_id, "city", '"Oslo"', "--wait", code=4).stderr
        shown = shell.run("calls", call_id).stdout
        assert 'on record  pay {"name": "ada"}' in shown and 'now asks   pay {"name":"bob"}' in shown
        assert "Paused flows, whose work may be half done: 1." in shell.run("doctor").stdout

        (parked,) = shell.json("resume", call_id, "--skip", "--wait", code=4)["waiting_for"]
        shown = shell.run("calls", call_id).stdout
        tree = [line.split("  20")[0].split() for line in shown.splitlines() if "─" in line]
        assert tree == [
            ["├─", "pay", "succeeded"],
            ["├─", "wait", "city", "done"],
            ["├─", "pay", "succeeded"],
            ["└─", "clean", "waiting"],
            ["└─", "erase", "awaiting-approval"],
        ]
        assert shell.json("approve", parked["call_id"], "--wait")["output"] == "draft"
        assert (shell.runs("ada"), shell.runs("bob")) == (1, 1)


def test_a_late_skip_does_not_count_for_a_pause_that_its_operator_has_not_read(tmp_path):
    with Shell(tmp_path) as shell:
        worker = start_paying_ada(shell, tmp_path)
        call_id = shell.json("call", "order", code=4)["call_id"]
        shell.stop(worker)
        worker = shell.start("worker", "shop.py", PAYEE="bob")
        shell.run("signal", call_id, "city", '"Oslo"', "--wait", code=4)
        assert 'now asks   pay {"name":"bob"}' in shell.run("calls", call_id).stdout

        # A deploy comes between the operator's look and their answer.
        shell.stop(worker)
        shell.start("worker", "shop.py", PAYEE="eve")
        block_until(lambda: 'now asks   pay {"name":"eve"}' in shell.run("calls", call_id).stdout)
        for late in ([], ["--pause", "1"]):
            assert "--pause 2" in shell.error("resume", call_id, "--skip", "--wait", *late, code=6)
        assert "no pause 3" in shell.error("resume", call_id, "--pause", "3", code=6)
        # Another try passes nothing, so it needs no number.
        assert shell.json("resume", call_id, "--wait", code=4)["state"] == "paused"
        assert shell.runs("eve") == 0

        assert "pause 3: flow-diverged" in shell.run("calls", call_id).stdout
        shell.run("resume", call_id, "--skip", "--pause", "3", "--wait", code=4)
        assert (shell.runs("ada"), shell.runs("bob"), shell.runs("eve")) == (1, 0, 1)
        assert "Only a paused flow" in shell.error("resume", call_id, code=6)
