"""Scripts that only state a version stand in for servers here: these tests are about the choice among them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from toolbus.deploy import binary
from toolbus.deploy.binary import find_server
from toolbus_contracts.errors import ConfigError


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def server(folder, version):
    return script(folder / "nats-server", f"echo nats-server: v{version}")


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("TOOLBUS_NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path / 'first'}:{tmp_path / 'second'}:.")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(binary, "SYSTEM_FOLDERS", (str(tmp_path / "sbin"),))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("place", ["second", "sbin", "cache/toolbus"])
def test_the_newest_server_wins_wherever_it_is(tmp_path, place):
    server(tmp_path / "first", "2.10.9")
    server(tmp_path, "9.0.0")
    newest = server(tmp_path / place, "2.10.27")
    assert find_server(pytest.fail) == (newest, (2, 10, 27))


def test_the_variable_wins_and_is_never_second_guessed(tmp_path, monkeypatch):
    server(tmp_path / "first", "2.10.27")
    monkeypatch.setenv("TOOLBUS_NATS_SERVER", str(server(tmp_path / "mine", "2.9.10")))
    assert find_server(pytest.fail).version == (2, 9, 10)
    server(tmp_path / "mine", "2.9.9")
    with pytest.raises(ConfigError, match=r"needs 2\.9\.10"):
        find_server()
    script(tmp_path / "mine/nats-server", "echo something else")
    with pytest.raises(ConfigError, match="not a nats-server"):
        find_server()


def test_a_failed_fetch_falls_back_to_2_9_and_is_not_tried_on_every_start(tmp_path):
    server(tmp_path / "sbin", "2.9.10")
    script(tmp_path / "first/apt-get", "echo 'E: no network' >&2; exit 100")
    said = []
    assert find_server(said.append).version == (2, 9, 10)
    assert "E: no network" in said[-1] and "Using nats-server 2.9.10" in said[-1]
    assert find_server(pytest.fail).version == (2, 9, 10)


def test_with_no_usable_server_the_error_gives_a_command_and_the_next_start_tries_again(tmp_path):
    server(tmp_path / "sbin", "2.8.4")
    with pytest.raises(ConfigError, match=r"Run: .* install .*nats-server"):
        find_server(print)
    server(tmp_path / "keg/bin", "2.12.7")
    script(tmp_path / "first/brew", f"echo '{tmp_path}/keg'")
    assert find_server(print).version == (2, 12, 7)


def test_starts_at_the_same_time_fetch_once(tmp_path):
    server(tmp_path / "keg/bin", "2.12.7")
    script(tmp_path / "first/brew", f"echo $1 >> '{tmp_path}/runs'; echo '{tmp_path}/keg'")
    with ThreadPoolExecutor(4) as pool:
        assert {found.version for found in pool.map(find_server, [print] * 4)} == {(2, 12, 7)}
    assert (tmp_path / "runs").read_text().split().count("install") == 1
