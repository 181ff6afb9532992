from dataclasses import replace

import psutil
import pytest

import toolbus
from tests.kit import block_until
from tests.toolbus.cli.processes import Shell, is_gone
from toolbus.demo.narrator import ClaimFailed
from toolbus.demo.tour import run_tour


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "tmp").mkdir()
    with Shell(tmp_path, TMPDIR=str(tmp_path / "tmp")) as shell:
        yield shell


def test_the_demo_shows_every_step_whatever_the_environment_says_and_cleans_up(shell):
    (shell.folder / "queue.py").write_text("raise SystemExit('a file of the user was run')")
    said = shell.run("demo", TOOLBUS_CREDS="missing.json", TOOLBUS_MAX_INPUT_BYTES="2").stdout
    for sign in ("replayed", "key-conflict", "invalid-input", "out-of-scope", "awaiting-approval", "tool-failed"):
        assert sign in said
    assert "SIGKILL" in said and "outcome-unknown" in said and "1 refund row for order A-3" in said
    assert "limit-exceeded" in said and "2 refund rows for order B-1" in said
    assert "charged once, and shipped once" in said
    assert "checks held" in said and "NOT TRUE" not in said
    assert not list((shell.folder / "tmp").iterdir()) and not (shell.folder / ".toolbus").exists()


def test_a_killed_demo_leaves_no_process(shell):
    demo = shell.spawn("demo")
    next(line for line in demo.stdout if "worker processes are up" in line)
    children = psutil.Process(demo.pid).children(recursive=True)
    demo.kill()
    assert len(children) >= 3
    block_until(lambda: all(map(is_gone, children)))


async def test_the_demo_fails_if_a_refund_is_booked_twice(monkeypatch, capsys):
    call = toolbus.Session.call

    async def forget_the_key(self, tool, input, **options):
        result = await call(self, tool, input, **options | {"key": None})
        return replace(result, replayed=True)

    monkeypatch.setattr(toolbus.Session, "call", forget_the_key)
    with pytest.raises(ClaimFailed, match="Step 2"):
        await run_tour()
    assert "3 refund rows" in capsys.readouterr().out
