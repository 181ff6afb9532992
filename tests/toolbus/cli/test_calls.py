import json
import signal
import subprocess

import anyio
import pytest

import toolbus
from tests.kit import block_until
from tests.toolbus.cli.processes import PATIENCE, TOOLBUS, Shell
from toolbus.cli.json_argument import json_text
from toolbus.cli.results import with_bus

HOSTILE = "\x1b[2J\x9b31m\u202e[bold]x[/nope]\r\nready Zoë"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("calls")) as shell:
        shell.start("dev")
        shell.worker = shell.start("worker", "shop.py")
        yield shell


def test_a_key_gives_one_run_and_a_pipe_gets_only_the_output(shell):
    first = shell.run("call", "pay", '{"name": "ada"}', "--key", "k")
    again = shell.json("call", "pay", "-", "--key", "k", input='{"name": "ada"}')
    assert json.loads(first.stdout) == again["output"] == "ada"
    assert again["replayed"] and again["call_id"] in first.stderr
    assert "key-conflict" in shell.run("call", "pay", '{"name": "bob"}', "--key", "k", code=1).stderr
    assert (shell.runs("ada"), shell.runs("bob")) == (1, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = tmp_path / "input.json"
    path.write_text('\n{\n  "value": "Zoë"\n}\n\n', encoding, newline="\r\n")
    assert json.loads(json_text(f"@{path}")) == {"value": "Zoë"}


def test_a_file_in_a_legacy_encoding_is_refused_by_name(shell):
    (shell.folder / "old.json").write_text('{"value": "Zoë"}', "cp1252")
    assert "Save it as UTF-8" in shell.error("call", "echo", "@old.json")


def test_a_parked_call_runs_once_it_is_approved(shell):
    call_id = shell.json("call", "erase", '{"name": "file"}', code=4)["call_id"]
    assert call_id in shell.run("calls", "--state", "awaiting-approval").stdout
    assert not shell.runs("file")
    assert shell.json("approve", call_id, "--wait", "--by", "grace", "--reason", "Asked twice")["output"] == "file"
    assert "grace already approved" in shell.error("deny", call_id, code=6)
    assert "nothing was cancelled" in shell.run("cancel", call_id, code=6).stderr
    assert "Asked twice" in shell.run("calls", call_id).stdout
    assert shell.runs("file") == 1


def test_an_approver_changes_the_input_or_says_why_not(shell):
    edited, denied = (shell.json("call", "erase", '{"name": "all"}', code=4)["call_id"] for _ in range(2))
    result = shell.json("approve", edited, "--wait", "--by", "grace", "--input", '{"name": "some"}')
    assert (result["output"], result["edited_input"]) == ("some", {"name": "some"})
    assert "grace already approved this call, with a changed input" in shell.error("approve", edited, code=6)
    assert shell.json("deny", denied, "--message", "No.", "--reason", "")["error"]["message"] == "No."
    assert not shell.runs("all")


@pytest.mark.parametrize(
    ("ask", "said"),
    [
        (lambda bus: bus.deny("id", by="grace", reason="x" * 1001), "reason: it takes at most 1,000 characters"),
        (lambda bus: bus.tools(["x" * 513]), "names: it takes at most 512 characters"),
        (lambda bus: bus.session("s", principal="p", tools=[]).call("echo", timeout=1e12), "at most 31,622,400"),
        (lambda bus: bus.calls(principal="Zo\udceb"), "not UTF-8"),
    ],
)
def test_an_argument_that_no_request_can_carry_is_refused_in_plain_words(shell, ask, said):
    with pytest.raises(toolbus.ConfigError, match=said):
        with_bus(None, shell.folder / ".toolbus/creds/dev-app.json", ask)


async def test_an_empty_changed_input_does_not_approve_the_defaults(shell):
    async with toolbus.connect(creds=shell.folder / ".toolbus/creds/dev-app.json") as bus:
        parked = await bus.session("s", principal="p", tools=["echo"]).call("echo", {"value": 1}, needs_approval=True)
        with pytest.raises(toolbus.RequestRejected, match="It is empty"):
            await bus.approve(parked.call_id, by="grace", input="")
        assert (await bus.deny(parked.call_id, by="grace")).state == "denied"


@pytest.mark.parametrize(("command", "state"), [("deny", "denied"), ("cancel", "cancelled")])
def test_a_call_that_is_denied_or_cancelled_never_runs(shell, command, state):
    waiting = shell.spawn("call", "erase", '{"name": "never"}', "--wait", "--json")
    call_id = block_until(waiting.log.read_text).split()[0]
    assert shell.json(command, call_id, "--by", "grace")["state"] == state
    assert f"grace already {state}" in shell.error("deny", call_id, code=6)
    assert waiting.wait(PATIENCE) == 1 and json.load(waiting.stdout)["state"] == state
    assert not shell.runs("never")


def test_cancelling_a_running_write_does_not_claim_that_it_stopped(shell):
    running = shell.spawn("call", "block", '{"name": "gate"}', "--json")
    block_until(lambda: shell.runs("gate"))
    call_id = shell.json("calls", "--tool", "block", "--limit", 1)["call_id"]
    assert shell.json("cancel", call_id, code=4)["state"] == "running"
    (shell.folder / "gate").touch()
    assert running.wait(PATIENCE) == 0 and json.load(running.stdout)["state"] == "succeeded"


def test_an_unknown_call_is_resolved_and_the_record_says_by_whom(shell):
    call_id = shell.json("call", "lose", "--key", "lost", code=5)["call_id"]
    assert "not an output of lose" in shell.error("resolve", call_id, "succeeded", "--output", '"7"', code=6)
    shell.run("resolve", call_id, "succeeded", "--output", "7", "--by", "grace")
    assert "grace already" in shell.error("resolve", call_id, "failed", code=6)
    assert shell.json("call", "lose", "--key", "lost")["output"] == 7
    assert shell.json("calls", call_id)["records"][-1]["by"] == "grace"
    assert "No call has the id" in shell.error("resolve", "nothing", "failed", code=6)


def test_the_raw_error_is_in_the_history_alone_and_no_text_reaches_the_terminal_as_code(shell):
    failed = shell.run("call", "crash", json.dumps({"text": HOSTILE}), "--session", HOSTILE, "--key", HOSTILE, code=1)
    call_id = failed.stderr.split()[0]
    history = shell.run("calls", call_id).stdout
    assert "hunter2" in history and "hunter2" not in failed.stdout + failed.stderr
    echoed = shell.run("call", "echo", json.dumps({"value": HOSTILE}), PYTHONIOENCODING="ascii").stdout
    exported = shell.run("calls", "--json", "--session", HOSTILE).stdout
    assert json.loads(echoed) == json.loads(exported)["key"] == HOSTILE
    listed, tools = shell.run("calls", "--tool", "crash").stdout, shell.run("tools").stdout
    assert "[bo" in listed and "[bold]x[/nope]" in history and "[red]" in tools
    for shown in (history, echoed, exported, listed, tools, shell.run("tools", "echo").stdout):
        assert shown.replace("\n", "").isprintable() and "\nready" not in shown


async def test_the_export_holds_every_call_once_with_its_records(shell):
    async with toolbus.connect(creds=shell.folder / ".toolbus/creds/dev-app.json") as bus:
        session = bus.session("bulk", principal="ada", tools=["echo"])
        async with anyio.create_task_group() as tasks:
            for number in range(1100):
                tasks.start_soon(session.call, "echo", f'{{\n"value": {number}}}')
    lines = [json.loads(line) for line in shell.run("calls", "--json", "--session", "bulk").stdout.splitlines()]
    assert sorted(line["records"][0]["input"]["value"] for line in lines) == list(range(1100))
    assert all(line["records"][-1]["output"] == line["records"][0]["input"]["value"] for line in lines)

    cursor = shell.run("calls", "--session", "bulk").stderr.split()[-1]
    assert lines[50]["call_id"] in shell.run("calls", "--session", "bulk", "--before", cursor, "--limit", 1).stdout
    cut = subprocess.run(
        ["sh", "-c", '"$0" calls --json | head -1', TOOLBUS], cwd=shell.folder, env=shell.env, capture_output=True
    )
    assert cut.stdout.count(b"\n") == 1 and not cut.stderr


POLICY = """
[[rule]]
tools = ["pay"]
when = "input.name == 'eve'"
decision = "deny"

[[rule]]
tools = ["echo"]
when = "input.value == 'default' && claims.role == 'clerk'"
decision = "ask"

[[rule]]
tools = ["*"]
decision = "allow"
"""


def test_policy_check_explains_a_call_as_the_bus_would_see_it(shell):
    (shell.folder / "policy.toml").write_text(POLICY, "utf-8-sig", newline="\r\n")
    check = ("policy", "check", "policy.toml")
    assert "valid" in shell.run(*check).stdout
    asked = shell.json(*check, "echo", "--claims", '{"role": "clerk"}', code=4)
    assert (asked["approver"], [step["matched"] for step in asked["steps"]]) == ("operator", [False, True])
    assert "does not name this destructive tool" in shell.run(*check, "erase", '{"name": "x"}', code=4).stdout
    assert "would refuse this input" in shell.error(*check, "pay")
    stored = shell.json("call", "pay", '{"name": "eve"}')["call_id"]
    assert shell.run(*check, "--call", stored, code=1).stdout.endswith("deny: policy.toml rule 1\n")


def test_policy_check_finds_a_misspelt_name(shell):
    rule = '[[rule]]\ntools = ["era*", "text-generation", "%s"]\ndecision = "ask"\n'
    for name, code, said in [("pay", 0, "Each name"), ("pai", 1, "rule 1: 'pai' fits no registered tool. Did you")]:
        (shell.folder / "names.toml").write_text(rule % name)
        assert said in shell.run("policy", "check", "names.toml", "--names", code=code).stdout


def test_policy_check_needs_no_bus_when_it_is_given_the_effect(tmp_path):
    with Shell(tmp_path) as shell:
        (tmp_path / "rules.py").write_text("def decide(request):\n    return 'allow'\n")
        (tmp_path / "broken.toml").write_text(POLICY.replace('"ask"', '"maybe"'))
        assert shell.json("policy", "check", "rules.py:decide", "pay", "--effect", "write")["decision"] == "allow"
        assert "give --effect" in shell.error("policy", "check", "rules.py:decide", "pay")
        assert "rule 2" in shell.error("policy", "check", "broken.toml")


def test_a_call_with_no_worker_says_so_and_ctrl_c_cancels_it(shell):
    (shell.folder / "other.py").write_text(
        'import toolbus\nw = toolbus.Worker("other")\n'
        'w.add_tool(print, name="idle", description="Idle.", effect="write", input_schema={"type": "object"})'
    )
    shell.stop(shell.start("worker", "other"))
    waiting = shell.spawn("call", "idle")
    block_until(lambda: "No copy of the worker other is up" in waiting.log.read_text())
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(PATIENCE) == 130 and "Traceback" not in waiting.log.read_text()
    assert shell.json("calls", "--tool", "idle")["state"] == "cancelled"
