import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import Page
from tests.kit import block_until
from tests.toolbus.cli.processes import PATIENCE, TOOLBUS, Shell

CALL_ID = re.compile(r"\b[0-9a-f]{21}\b")


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = Page(Path(__file__).parents[3] / "docs/tutorial.md")
    blocks = [block.text for block in page.blocks if not block.title]
    dev, worker, calls, approval, policy, app_output, slow_call, lost, resolution, *flow = blocks
    real_ids = {}

    def compare(shown, printed):
        assert CALL_ID.sub("ID", printed) == CALL_ID.sub("ID", shown)
        real_ids.update(zip(CALL_ID.findall(shown), CALL_ID.findall(printed), strict=True))

    def arguments(line):
        return [real_ids.get(word, word) for word in shlex.split(line)[1:]]

    def output_of(*command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": PATIENCE}
        return subprocess.run(command, cwd=tmp_path, env=shell.env, **options).stdout

    def follow(transcript):
        for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
            line, _, shown = step.partition("\n")
            compare(shown, output_of(TOOLBUS, *arguments(line)))

    with Shell(tmp_path, TOOLBUS_LEASE="3") as shell:
        for name, text in page.files.items():
            (tmp_path / name).write_text(text)
        shell.start(*arguments(dev))
        shop = shell.start(*arguments(worker))
        follow(calls + approval + policy)
        compare(app_output, output_of(sys.executable, "app.py"))
        slow = shell.spawn(*arguments(slow_call))
        block_until(lambda: shell.json("call", "lookup_order", '{"order_id": "A-3"}')["output"]["refunded_cents"])
        block_until(lambda: shop.terminate() or shop.poll() is not None)
        assert slow.wait(PATIENCE) == 5
        compare(lost, slow.log.read_text().splitlines(keepends=True)[-1])
        shell.start(*arguments(worker))
        follow(resolution)
        flow_worker, flow_call, flow_end = flow
        returns = shell.start(*arguments(flow_worker))
        follow(flow_call)
        returns.kill()
        shell.start(*arguments(flow_worker))
        follow(flow_end)
