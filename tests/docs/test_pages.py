"""Every snippet of the manual runs, and every relative link leads somewhere.

A page's `python` blocks run in order as one program, in a temporary folder with a development bus. A block with
`title="NAME"` is saved under that name instead, and one with `no-run` is only compiled. Where the page shows
`toolbus dev --policy NAME` or `toolbus worker NAME` for a file that it saves, the bus gets that policy or worker.
Saved files named `test_*.py` are run with pytest.
"""

import ast
import os
import re
import subprocess
import sys
import tomllib
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

from tests.docs.pages import Page
from tests.kit import PATIENCE
from toolbus.testing import open_testbed

ROOT = Path(__file__).parents[2]
MANUAL = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
OTHERS = [Page(path) for path in sorted({*ROOT.glob("*.md"), *ROOT.glob("*/*.md"), *ROOT.glob("examples/*/*.md")})]


def each(pages):
    by_name = {str(page.path.relative_to(ROOT)): page for page in pages}
    return pytest.mark.parametrize("page", by_name.values(), ids=by_name)


def check_syntax(page: Page) -> None:
    for block in page.blocks:
        if block.language == "python":
            compile("\n" * (block.line + 1) + block.text, page.path, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        elif block.language == "toml":
            tomllib.loads(block.text)


async def run_page(page: Page, folder: Path) -> None:
    files = page.files
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLBUS_", "PYTEST_"))}
    env |= {name: value for name, value in os.environ.items() if name == "TOOLBUS_NATS_SERVER"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])

    def saved(arguments: list[str]) -> list[str]:
        return [argument for argument in arguments if argument.partition(":")[0] in files]

    async def run(*arguments: str | Path, input: str = "\n") -> None:
        command = [sys.executable, *arguments]
        # Sooner than pytest's own limit, which would leave the process running.
        with anyio.fail_after(PATIENCE):
            done = await anyio.run_process(command, input=input.encode(), cwd=folder, env=env, check=False)
        assert done.returncode == 0, f"{done.stdout.decode()}\n{done.stderr.decode()}"

    policies = [folder / name for arguments in page.commands("dev") for name in saved(arguments)]
    workers = dict.fromkeys(name for arguments in page.commands("worker") for name in saved(arguments))
    async with open_testbed(folder / ".toolbus") as testbed, AsyncExitStack() as stack:
        await testbed.add_core(policy=policies[0] if policies else None)
        for worker in workers:
            command = ["toolbus", "worker", worker]
            process = await anyio.open_process(command, cwd=folder, env=env, stderr=subprocess.STDOUT)
            stack.push_async_callback(process.aclose)
            stack.callback(lambda process=process: process.returncode is None and process.kill())
            await wait_until_ready(process)
        await run(Path(__file__).with_name("run_program.py"), page.path, input=page.program + "\n")
    if tests := [name for name in files if Path(name).match("test_*.py")]:
        await run("-m", "pytest", "-q", "--basetemp", folder / ".tmp", *tests)


async def wait_until_ready(process) -> None:
    printed = ""
    async for chunk in process.stdout:
        printed += chunk.decode()
        if "ready" in printed.replace("already", ""):
            return
    pytest.fail(f"The worker stopped:\n{printed}")


@each(page for page in MANUAL if page.program.strip() or any(name.endswith(".py") for name in page.files))
async def test_the_snippets_run(page, tmp_path):
    await run_page(page, tmp_path)


@each(MANUAL + OTHERS)
def test_the_links_lead_somewhere_and_the_code_compiles(page):
    assert list(page.broken_links()) == []
    check_syntax(page)


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    index = (docs / "README.md").read_text("utf-8")
    pages = {str(path.relative_to(docs)) for path in docs.rglob("*.md")} - {"README.md"}
    assert sorted(page for page in pages if f"({page})" not in index) == []


def test_each_test_that_is_said_to_hold_a_promise_exists():
    cited = re.findall(r"\[`(test_\w+)`\]\((.+?)\)", (ROOT / "docs/concepts/promises.md").read_text("utf-8"))
    assert cited
    assert [
        name for name, file in cited if f"def {name}(" not in (ROOT / "docs/concepts" / file).read_text("utf-8")
    ] == []


def written(folder: Path, text: str) -> Page:
    (folder / "page.md").write_text(text)
    return Page(folder / "page.md")


async def test_a_snippet_that_fails_is_reported_by_its_line_in_the_page(tmp_path):
    page = written(
        tmp_path,
        '```python title="shop.py"\nPRICE = 3\n```\n'
        "```python\nimport shop, toolbus\nasync with toolbus.connect() as bus:\n    tools = await bus.tools()\n```\n"
        "```python no-run\nraise SystemExit(0)\n```\n"
        "```python\nraise ValueError(shop.PRICE, tools)\n```\n",
    )
    with pytest.raises(AssertionError, match=r'(?s)page.md", line 13.*ValueError: \(3, \[\]\)'):
        await run_page(page, tmp_path)


def test_a_broken_link_and_a_block_that_does_not_compile_are_found(tmp_path):
    links = "[a](page.md#the-bus-api) [b](#nowhere) [c](gone.md) ![d](gone.png) [e](https://example.org) `[f](g)`"
    page = written(tmp_path, f"# The `Bus` API\n{links}\n```python no-run\ndef\n```\n")
    assert list(page.broken_links()) == ["#nowhere", "gone.md", "gone.png"]
    with pytest.raises(SyntaxError):
        check_syntax(page)
