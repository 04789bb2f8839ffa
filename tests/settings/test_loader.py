import subprocess
import sys

import pytest

from keelson_mcp import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import MAX_CONFIG_BYTES, Settings, parse_config, read_config
from keelson_mcp.settings.variables import fill, literal

GOOD = '[servers.git]\ncommand = "uvx"\nargs = ["é"]\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[servers.a]\ncomand = "x"', ["servers.a.comand", "Did you mean command?"]),
        ('[server.a]\ncommand = "x"', ["Did you mean servers?"]),
        ('[servers.a]\ncommand = "x"\nsandbox = { raed = [] }', ["servers.a.sandbox.raed", "mean read?"]),
        ('[servers.a]\ncommand = "x"\nargs = [1]', ["servers.a.args[0]", "string"]),
        ('[servers.a]\ncommand = "x"\nshare = "all"', ["servers.a.share", "'project'"]),
        ('[servers.a]\ncommand = "x"\nenv = { T = "${TOKEN}" }', ["servers.a.env.T", "${env:TOKEN}"]),
        ('[servers.host]\ncommand = "x"', ["reserved"]),
        ('[servers.a__b]\ncommand = "x"', ["a__b"]),
        ('[servers.a-b]\ncommand = "x"\n[servers.a_b]\ncommand = "x"', ["clash"]),
        ("\n\n[servers.a\n", ["line 3"]),
    ],
)
def test_an_error_names_the_file_the_place_and_the_fix(tmp_path, text, said):
    with pytest.raises(Refusal) as refused:
        parse_config(text, tmp_path / "config.toml")
    for words in [str(tmp_path / "config.toml"), *said]:
        assert words in str(refused.value)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(GOOD, encoding="utf-8-sig", newline="\r\n")
    assert read_config(path) == parse_config(GOOD, path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(GOOD.encode("utf-16"), "UTF-8"), (b"#" * (MAX_CONFIG_BYTES + 1), "limit")],
    ids=["utf-16", "huge"],
)
def test_an_unreadable_file_is_refused_by_its_cause(tmp_path, data, cause):
    (tmp_path / "config.toml").write_bytes(data)
    with pytest.raises(Refusal, match=cause):
        read_config(tmp_path / "config.toml")


def test_variables_override_keys(tmp_path):
    assert parse_config("[http]\nport = 1", tmp_path, {"KEELSON_HTTP_PORT": "2"}).http.port == 2
    with pytest.raises(Refusal, match="KEELSON_HTTP_PORT"):
        parse_config("", tmp_path, {"KEELSON_HTTP_PORT": "many"})


def test_a_variable_is_toml_or_bare_text_and_only_the_given_ones_count(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELSON_HTTP_PORT", "9")
    env = {
        "KEELSON_HTTP_REQUIRE_TOKEN": "false",
        "KEELSON_HTTP_NO_SUCH_KEY": "1",
        "keelson_http_enabled": "false",
        "KEELSON_EXPOSE_HIDE": "['mcp__git__*']",
        "KEELSON_WORKFLOWS_ENV": "{ TZ = 'UTC' }",
        "KEELSON_VAULT_BACKEND": "file",
    }
    config = parse_config("[http]\nenabled = true", tmp_path, env)
    assert config.http.model_dump() == {"enabled": True, "port": 7878, "require_token": False}
    assert (config.expose.hide, config.workflows.env) == (["mcp__git__*"], {"TZ": "UTC"})
    assert config.vault.backend == "file"
    with pytest.raises(
        Refusal, match=r"variable KEELSON_HTTP_PORT: http\.port: it should be a valid integer"
    ):
        parse_config("", tmp_path, {"KEELSON_HTTP_PORT": ""})


def test_without_overrides_pydantic_settings_is_not_imported():
    check = (
        "import sys; from keelson_mcp.settings.loader import parse_config;"
        "parse_config('', None, {'KEELSON_HOME': '/x'}); sys.exit('pydantic_settings' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


async def test_a_broken_edit_leaves_the_last_good_config(tmp_path):
    home = Home.at(tmp_path)
    home.config.write_text(GOOD, encoding="utf-8")
    settings = Settings(home)
    home.config.write_text("[servers")
    await settings.refresh()
    assert list(settings.config.servers) == ["git"]
    assert settings.error.code == "bad_config"
    home.config.write_text("")
    await settings.refresh()
    assert (settings.config.servers, settings.error) == ({}, None)


@pytest.mark.parametrize("text", ["${env:A}", "$${x}", "$ {a} $b", "${a${b}}"])
def test_a_value_that_is_filled_in_stays_text(text):
    assert fill(literal(text), lambda variable: "filled") == text
    assert fill("${env:A}", lambda variable: text) == text
