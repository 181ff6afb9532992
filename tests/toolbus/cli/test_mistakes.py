import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from tests.toolbus.cli.processes import Shell
from toolbus.cli import COMMANDS
from toolbus.cli.invoke import load_command
from toolbus.cli.json_argument import json_text
from toolbus.cli.reference import cli_reference
from toolbus.cli.worker_source import load_worker
from toolbus_contracts.errors import ConfigError


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


def test_help_lists_every_command_without_loading_any_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "toolbus", "--help"], capture_output=True, text=True
    )
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "toolbus.cli" in loaded
    assert not loaded & {"typer", "rich", "anyio", "nats", "msgspec"}


def test_the_version_is_that_of_the_package(shell):
    assert shell.run("--version").stdout == f"toolbus {version('toolbus')}\n"


def test_the_reference_covers_every_command():
    page = cli_reference()
    assert all(f"\n## toolbus {name}\n" in page for name in COMMANDS)
    assert "### toolbus policy check" in page and "`--start-within SECONDS`" in page


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["aprove"], "Did you mean 'approve'?"),
        (["calls", "--state", "done"], "'succeeded'"),
        (["resolve"], "CALL_ID"),
        (["tools"], "Run `toolbus dev`"),
        (["call", "echo", "@missing.json"], "Cannot read missing.json"),
        (["call", "echo", "-"], "Standard input is empty"),
        (["call", "echo", "@/dev/zero"], "larger than"),
        (["call", '{"value": 1}'], "cannot name a tool"),
        (["calls", ""], "'CALL_ID': it is empty"),
        (["worker", "missing.py"], "no Python file"),
        (["dev", "--policy", "shop.py"], "shop.py:decide"),
        (["restore", "shop.py"], "not a toolbus backup"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(shell, arguments, said):
    assert said in shell.error(*arguments)


def test_a_bad_setting_gets_one_line(shell):
    assert "lease" in shell.error("dev", TOOLBUS_LEASE="soon")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    "line",
    ["approve ID --input", "call pay", "init --store-dir", "init --dir", "retire a", "artifacts get", "tools --url"],
)
def test_a_variable_that_is_not_set_is_not_taken_for_a_default_or_for_this_folder(here, line):
    name, *rest = line.split()
    with pytest.raises(typer.BadParameter, match="it is empty"):
        load_command(name, COMMANDS[name].module).main([*rest, ""], standalone_mode=False)
    assert not list(here.iterdir())


@pytest.mark.parametrize(("given", "said"), [(" \n", "is empty"), ('{"name": "Zo\udceb"}', "not UTF-8")])
def test_json_on_the_command_line_is_not_guessed_at(given, said):
    with pytest.raises(ConfigError, match=said):
        json_text(given)


TWO = "import toolbus\nfirst = same = toolbus.Worker('one')\nsecond = toolbus.Worker('two')\n"


@pytest.mark.parametrize(
    ("text", "source", "said"),
    [
        ("x = 1", "mine.py", "defines no worker"),
        (TWO, "mine.py", "mine.py:first or mine.py:second"),
        (TWO, "mine:third", "no toolbus.Worker called third"),
        ("\n\ndef (", "mine.py", "mine.py, line 3: SyntaxError"),
        ("\nimport not_installed", "mine", "mine.py, line 2: ModuleNotFoundError"),
        (TWO + "@first.tool\ndef f(): pass", "mine.py", "mine.py, line 4: A tool must state its effect"),
        ("", "not_a_module:worker", "No module named 'not_a_module'"),
    ],
)
def test_a_worker_that_does_not_load_is_explained(here, text, source, said):
    (here / "mine.py").write_text(text)
    with pytest.raises(ConfigError, match=said):
        load_worker(source)


@pytest.mark.parametrize("source", ["app/mine.py:second", "app.mine:second", "app/json.py", "app/My Shop.PY"])
def test_a_worker_loads_from_a_file_or_module_saved_on_windows(here, source):
    (here / "app").mkdir()
    (here / "app/mine.py").write_text(TWO, "utf-8-sig", newline="\r\n")
    for name in ("json.py", "My Shop.PY"):
        (here / "app" / name).write_text("from mine import second")
    assert load_worker(source).name == "two"
    assert hasattr(sys.modules["json"], "loads")
