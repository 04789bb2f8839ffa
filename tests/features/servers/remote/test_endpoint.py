"""What may be sent where. These are decisions only: nothing here connects."""

from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.remote.endpoint import fill_url, locate
from keelson_mcp.settings.loader import parse_config
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.proxies import proxy_for


def located(value="hunter22", **entry):
    return locate("r", ServerEntry(**entry), lambda variable: value, {})


@pytest.mark.parametrize(
    "entry",
    [
        {"url": "http://a.invalid/mcp", "headers": {"X-Team": "hunter22"}},
        {"url": "HTTP://me:hunter22@a.invalid/mcp"},
        {"url": "ws://a.invalid/${secret:key}/mcp"},
        {"url": "http://a.invalid/mcp?api_key=hunter22"},
        {"url": "http://127.0.0.1.invalid/${env:MY_TOKEN}"},
        {"url": "http://localhost:1@a.invalid/"},
    ],
)
def test_credentials_do_not_go_in_the_clear_unless_the_entry_says_so(entry):
    with pytest.raises(Refusal, match="insecure = true") as refused:
        located(**entry)
    assert "hunter22" not in str(refused.value)
    assert located(**entry, insecure=True).origin.endswith(".invalid")


@pytest.mark.parametrize(
    "origin", ["https://a.invalid", "http://localhost:1", "ws://[::1]:2", "http://127.0.0.2"]
)
def test_loopback_and_tls_take_credentials(origin):
    assert located(url=f"{origin}/mcp", headers={"X-Key": "k"}).origin == origin


@settings(derandomize=True)
@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_a_value_in_a_url_stays_text(value):
    url = urlsplit(
        fill_url("https://me:${secret:a}@a.invalid/${secret:a}?k=${secret:a}&z=1", lambda _: value)
    )
    assert (url.hostname, unquote(url.password), unquote(url.path)) == ("a.invalid", value, f"/{value}")
    assert parse_qs(url.query) == {"k": [value], "z": ["1"]}


def test_a_variable_may_be_the_start_or_the_host():
    assert located("http://a.invalid:81/x", url="${env:BASE}/mcp").url == "http://a.invalid:81/x/mcp"
    assert located("a.invalid:81", url="http://${env:HOST}/mcp").url == "http://a.invalid:81/mcp"


def test_a_header_value_cannot_add_a_header():
    entry = {"url": "https://a.invalid", "headers": {"X-Key": "${secret:a}"}}
    assert located("key\n", **entry).headers == (("x-key", "key"),)
    with pytest.raises(Refusal, match="line break") as refused:
        located("hunter22\r\nX-Admin: 1", **entry)
    assert "hunter22" not in str(refused.value)


def test_proxies_follow_the_usual_variables():
    env = {"HTTPS_PROXY": "p.invalid:1", "no_proxy": "x, .inside.invalid", "ALL_PROXY": "http://q.invalid"}
    assert proxy_for("wss://a.invalid/", env) == "http://p.invalid:1"
    assert proxy_for("http://a.invalid/", env) == "http://q.invalid"
    assert proxy_for("https://b.inside.invalid:8/", env) is proxy_for("https://localhost/", env) is None


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("", "command is missing"),
        ('url = "https://a"\ncommand = "x"', "both a command and a url"),
        ('url = "https://a"\nsandbox = false', "with a command can have sandbox"),
        ('command = "x"\nheaders = {}', "with a url can have headers"),
        ('url = "a.invalid/hunter22"', "should start with https://"),
        ('url = "https://me:hunter22@a:port"', "not a valid URL"),
        ('url = "wss://a"\ntransport = "sse"', "needs no transport"),
        ('url = "https://a"\nheaders = { "A b" = "hunter22" }', "header's name"),
        ('url = "https://a"\nheaders = { A = "1", a = "2" }', "differ only in case"),
    ],
)
def test_a_wrong_entry_is_explained(keys, problem):
    with pytest.raises(Refusal, match=problem) as refused:
        parse_config(f"[servers.r]\n{keys}", Path("config.toml"))
    assert "servers.r" in str(refused.value) and "hunter22" not in str(refused.value)
