"""Config files as Claude Desktop, Cursor and VS Code write them."""

import json

import pytest

import toolbus
from toolbus.adapters.mcp.config import read_config
from toolbus.adapters.mcp.secrets import Secrets

VS_CODE = """// Servers for this project.
{
  "inputs": [
    { "type": "promptString", "id": "db-login", "password": true },
    { "type": "promptString", "id": "region", "default": "eu" },
  ],
  /* "servers": {}, */
  "servers": {
    "files": {
      "type": "stdio",
      "command": "${userHome}${/}bin${pathSeparator}files", // Built here.
      "args": ["${workspaceFolder}/a//b", "${workspaceFolderBasename}", "${input:region}", "/* kept, ] */",],
      "env": { "LOGIN": "${input:db-login}", "MODE": "${env:MODE}", "UNSET": null },
      "envFile": "${workspaceFolder}/.env",
      "dev": { "watch": "src/**/*.ts" },
    },
  },
} // The end."""


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_a_vs_code_config_means_what_it_means_to_the_editor(tmp_path, monkeypatch):
    for name, value in {"HOME": "/home/ann", "DB_LOGIN": "open-sesame-123", "MODE": "fast"}.items():
        monkeypatch.setenv(name, value)
    project = tmp_path / "shop"
    saved(project / ".env", '\ufeff# Keys\r\nexport API_KEY="key-$0123456789"\r\n\r\nMODE=slow\r\n')
    [server] = read_config(saved(project / ".vscode" / "mcp.json", VS_CODE))
    assert (server.target, server.cwd) == ("/home/ann/bin/files", str(project))
    assert server.args == [f"{project}/a//b", "shop", "eu", "/* kept, ] */"]
    assert server.env == {"API_KEY": "key-$0123456789", "LOGIN": "open-sesame-123", "MODE": "fast"}
    assert Secrets([server]).mask("open-sesame-123 key-$0123456789 eu") == "*** *** eu"


@pytest.mark.parametrize("place", ["mcpServers", "mcp/servers", "mcp.servers", "customizations/vscode/mcp/servers"])
def test_servers_are_found_wherever_an_editor_keeps_them(tmp_path, monkeypatch, place):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    content = {"one": {"command": "npx -y 'a b' ${workspaceFolder}"}}
    for key in reversed(place.split("/")):
        content = {key: content}
    [server] = read_config(saved(tmp_path / ".cursor" / "mcp.json", content))
    assert [server.target, *server.args] == ["npx", "-y", "a b", str(tmp_path / "my project")]


def test_numbers_may_be_text_and_a_shells_own_variables_are_left_to_it(tmp_path):
    script = {"command": "sh", "args": ["-c", "run ${1}", "8"], "disabled": "false", "toolbus": {"timeout": "30"}}
    remote = {"url": "http://127.0.0.1/mcp", "headers": {"X-Version": 2, "X-Unset": None}}
    one, two = read_config(saved(tmp_path / "mcp.json", {"servers": {"script": script, "remote": remote}}))
    assert (one.args, one.rules.timeout, two.headers) == (["-c", "run ${1}", "8"], 30, {"X-Version": "2"})


def test_an_argument_that_names_a_variable_of_the_entry_is_left_to_its_command(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "of the shell")
    monkeypatch.setenv("REGION", "eu")
    args = ["mcp-remote", "--header", "Authorization:${AUTH_HEADER}", "--header", "Key: ${API_KEY}", "${REGION}"]
    env = {"AUTH_HEADER": "Bearer abc", "API_KEY": "of the entry", "REGION": "${REGION}"}
    [server] = read_config(saved(tmp_path / "c.json", {"servers": {"a": {"command": "npx", "args": args, "env": env}}}))
    assert server.args == [*args[:-1], "eu"]


@pytest.mark.parametrize(
    ("secret", "entry"),
    [
        ("abcdefghijklm", {"env": {"AUTH_HEADER": "Bearer %s"}}),
        ("abcdefghijklm", {"env": {"HEADERS": '{"Version": "2022-06-28-beta", "Authorization": "Bearer %s"}'}}),
        ("abcdefghijklm", {"args": ["--config", '{"db":{"apiKey":"%s"}}']}),
        ("abcdefghijklm", {"args": ["--header", "X-Api-Key:%s"]}),
        ("abcdefghijklm", {"args": ["-token", "%s"]}),
        ("pa#ss&word 0123", {"args": ["-e", "PGPASSWORD=%s"]}),
        ("correct horse battery", {"env": {"SSH_PASSPHRASE": "%s"}}),
        ("rk_live_0123456789abc", {"env": {"STRIPE_API_KEY_LIVE": "%s"}}),
    ],
    ids=range(8),
)
def test_a_secret_is_found_wherever_configs_keep_one(tmp_path, secret, entry):
    settings = {"TOKEN_FILE": "/srv/tokens/2030.json", "AUTH_MODE": "client_credentials", "MAX_TOKENS": "100000"}
    server = json.loads(json.dumps(entry).replace("%s", secret))
    server |= {"command": "x", "env": server.get("env", {}) | settings}
    secrets = Secrets(read_config(saved(tmp_path / "mcp.json", {"servers": {"a": server}})))
    ordinary = " ".join([*settings.values(), "2022-06-28-beta"])
    assert secrets.mask_output(f"{secret} {ordinary}") == secrets.mask(f"{secret} {ordinary}") == f"*** {ordinary}"


@pytest.mark.logs_error("NO_SUCH is not set")
def test_a_server_with_a_mistake_is_left_out_and_the_others_are_read(tmp_path, caplog):
    servers = {"bad": {"command": "x", "args": ["${NO_SUCH}"]}, "good": {"command": "x"}}
    assert [each.name for each in read_config(saved(tmp_path / "mcp.json", {"mcpServers": servers}))] == ["good"]
    assert "server 'bad'" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"servers": {\n"a": {"command": "C:\\Users\\x"}}}', "Invalid .escape, near line 2"),
        ('{"servers": {"a": {"command": "x", "disabled": true, "disabled": false}}}', "'disabled' twice"),
        ('{"servers": {"a": {"command": "${config:python.path}"}}}', "only an editor knows"),
        ('{"servers": {"a": {"command": "x", "args": ["${input:api-key}"]}}}', "Set the environment variable API_KEY"),
        ("// Nothing yet.", "not valid JSON"),
        ("[" * 100_000, "cannot be read"),
    ],
    ids=range(6),
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(toolbus.ConfigError, match=cause):
        read_config(saved(tmp_path / "mcp.json", text))
