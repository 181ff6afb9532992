"""The browser module under Node: its own tests, its types, and its package."""

import json
import os
import re
import subprocess

import anyio

from tests.bridge.rig import SECRET, WEB
from toolbus.bridge import Address
from toolbus_bridge.catalog import model_name

TSC = WEB / "node_modules" / ".bin" / "tsc"


async def run(*command, cwd=WEB, **env):
    done = await anyio.run_process(command, cwd=cwd, env=os.environ | env, stderr=subprocess.STDOUT, check=False)
    assert done.returncode == 0, done.stdout.decode()[-12_000:]
    return done.stdout.decode()


async def node_tests(file, **env):
    report = await run("node", "--test", "--test-reporter=spec", f"test/{file}", **env)
    assert int(re.search(r"pass (\d+)", report)[1]) > 20


async def test_the_controller_works_with_a_model_in_the_same_runtime():
    odd = [("9 lives", "-"), ("Grüße \U0001f600", 'a"\\\n\x7f\u2028'), ("_", "_"), ("x" * 200, "y")]
    names = [(component, tool, model_name(Address(component=component, tool=tool))) for component, tool in odd]
    await node_tests("controller.test.js", BRIDGE_NAMES=json.dumps(names))


async def test_the_real_ai_sdk_clients_work_against_two_copies_of_the_bridge(rig):
    for copy in rig.copies:
        await copy.stack.aclose()
    # Short streams, so that every test also resumes some.
    copies = [await rig.add_copy(stream_lifetime=0.5, tab_lease=4) for _ in range(2)]
    await node_tests("chat.test.js", BRIDGE_URLS=" ".join(copy.url for copy in copies), BRIDGE_SECRET=SECRET)


async def test_the_module_and_a_react_page_that_uses_it_pass_tsc():
    assert await run(TSC, "-p", ".") == ""


async def test_the_declarations_are_those_that_npm_run_types_writes(tmp_path):
    await run(TSC, "-p", "tsconfig.types.json", "--outDir", tmp_path)
    fresh, kept = ({file.name: file.read_text() for file in folder.iterdir()} for folder in (tmp_path, WEB / "types"))
    assert fresh == kept


async def test_the_package_installs_from_its_folder_and_needs_no_other(tmp_path):
    (tmp_path / "package.json").write_text("{}")
    await run("npm", "install", "--install-links", "--offline", "--no-audit", WEB, cwd=tmp_path)
    assert await run("node", "-e", "import('toolbus').then((it) => console.log(it.Controller.name))", cwd=tmp_path) == (
        "Controller\n"
    )
    assert [folder.name for folder in (tmp_path / "node_modules").glob("[!.]*")] == ["toolbus"]
