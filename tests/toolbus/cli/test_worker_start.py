"""`toolbus worker` takes code as people lay it out, and reloads it."""

import asyncio
import sys

import psutil
import pytest

from tests.kit import block_until
from tests.toolbus.cli.processes import WORKER, Shell, is_gone
from toolbus.cli.worker_source import load_on_loop, load_worker


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("start")) as shell:
        shell.start("dev")
        yield shell


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty working directory, and forgets their modules afterwards."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in ("store", "app", "prices", "src")]:
        del sys.modules[name]
    asyncio.set_event_loop(None)


APP = "import toolbus\nworker = toolbus.Worker('store')\n"
PRICES = "\n@worker.tool(effect='read', description='Price.')\ndef price(): ...\n"


@pytest.mark.parametrize(
    ("folder", "init", "imports", "imports_back"),
    [
        ("store", "", "from . import prices", "from .app import worker"),
        ("store", "", "import store.prices", "from store.app import worker"),
        ("store", "", "import prices", "from app import worker"),
        ("store", "from .app import worker", "from . import prices", "from .app import worker"),
        ("src/store", "", "from store import prices", "from store.app import worker"),
        ("store", None, "from . import prices", "from .app import worker"),
        ("store", None, "import store.prices", "from store.app import worker"),
        ("store", None, "import prices", "from app import worker"),
    ],
)
def test_a_file_in_a_package_is_one_module_by_whatever_name_it_is_imported(write, folder, init, imports, imports_back):
    write({f"{folder}/app.py": APP + imports, f"{folder}/prices.py": imports_back + PRICES})
    if init is not None:
        write({f"{folder}/__init__.py": init})
    assert list(load_worker(f"{folder}/app.py").tools) == ["price"]


@pytest.mark.parametrize(
    "code",
    [
        "loop = asyncio.get_event_loop()",
        "loop = asyncio.get_running_loop()",
        "loop = asyncio.get_event_loop()\nloop.run_until_complete(asyncio.sleep(0))",
        "loop = asyncio.get_event_loop()\nasyncio.run(asyncio.sleep(0))",
        "asyncio.set_event_loop(loop := asyncio.new_event_loop())",
    ],
)
def test_a_worker_runs_on_the_loop_that_its_module_saw(write, code):
    write({"app.py": f"{APP}import asyncio, prices\n{code}", "prices.py": "from app import worker" + PRICES})
    worker, loop = load_on_loop(lambda: load_worker("app.py"))
    loop.close()
    assert loop is sys.modules["app"].loop and list(worker.tools) == ["price"]


CLIENT = '''
import asyncio, toolbus

worker, loop = toolbus.Worker("client"), asyncio.get_event_loop()

@worker.tool(effect="read")
async def ask() -> int:
    """Use the loop as a client would."""
    return await loop.run_in_executor(None, int, "7")
'''


def test_a_client_made_at_import_works_in_a_call(shell):
    (shell.folder / "client.py").write_text(CLIENT)
    worker = shell.start("worker", "client.py")
    assert shell.json("call", "ask")["output"] == 7
    shell.stop(worker)


def test_a_reload_lets_a_running_write_finish_and_outlives_a_syntax_error(shell):
    source, parent = shell.folder / "shop.py", shell.start("worker", "shop.py", "--reload")
    write = shell.spawn("call", "block", '{"name": "gate"}')
    block_until(lambda: shell.runs("gate"))
    source.write_text(WORKER + "def (")
    block_until(lambda: "shop.py changed" in parent.log.read_text())
    (shell.folder / "gate").touch()
    assert (write.wait(), write.stdout.read(), shell.runs("gate")) == (0, '"gate"\n', 1)

    block_until(lambda: "It starts again" in parent.log.read_text())
    assert "SyntaxError" in parent.log.read_text()
    source.write_text(WORKER.replace("return value", "return 'new'"))
    assert parent.stdout.readline().startswith("ready")
    assert shell.json("call", "echo")["output"] == "new"
    [child] = psutil.Process(parent.pid).children()
    shell.stop(parent)
    assert is_gone(child)


def test_a_reloading_worker_does_not_outlive_its_parent(shell):
    parent = shell.start("worker", "shop.py", "--reload")
    [child] = psutil.Process(parent.pid).children()
    parent.kill()
    block_until(lambda: is_gone(child))
