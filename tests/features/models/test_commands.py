import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.admin import doctor
from keelson_mcp.settings.loader import parse_config
from tests.support.gateway import Raw, bench
from tests.support.model import ScriptedModel

KEY = "k3y-of-the-gateway"
GATEWAY = '[providers.a]\nmodel = "m"\nbase_url = '


async def command(it, name, **arguments):
    operator = replace(it.host.caller(it.folder), kind="operator")
    return (await it.host.core.executor.call(Call(f"mcp__host__{name}", arguments, operator)))[
        "structuredContent"
    ]


def test_add_test_and_remove_on_the_command_line(keelson):
    keelson.configure(vault={"backend": "file"})
    with ScriptedModel(lambda turn: "ready") as model:
        options = ["--base-url", f"{model.url}/v1", "--model", "tiny", "--tier", "deep=huge", "--key"]
        slip = keelson.run("provider", "add", "local", *options, KEY)
        assert (slip.returncode, KEY in slip.stderr) == (2, False)
        assert keelson.data("provider", "add", "local", *options, input=f"\ufeff{KEY}\r\n")["default"]
        assert "local (huge) answered" in keelson.run("provider", "test", "--model", "deep").stdout
        assert model.turns[0].headers["authorization"] == f"Bearer {KEY}"
    assert "local (default)  gateway  tiny" in keelson.run("provider", "list").stdout
    assert not any(
        KEY.encode() in path.read_bytes() for path in [keelson.config, *keelson.home.glob("host.db*")]
    )
    assert keelson.data("provider", "remove", "local") == {"id": "local", "kept": "provider_local"}


async def test_a_new_default_replaces_the_old_and_a_refused_entry_stores_nothing(tmp_path):
    async with bench(tmp_path, entry={"default": True}) as it:
        await command(it, "add_provider", id="claude", entry={"default": True})
        listed = (await command(it, "list_providers"))["providers"]
        assert [(p["kind"], p["default"]) for p in listed] == [("gateway", False), ("claude", True)]
        for id, problem in (
            ("claude", "already has"),
            ("other", "needs a base_url"),
            ("a b", "must be letters"),
        ):
            with pytest.raises(Refusal, match=problem):
                await command(it, "add_provider", id=id, entry={}, key=KEY)
        with pytest.raises(Refusal, match="Did you mean claude"):
            await command(it, "remove_provider", id="cloude")
        assert it.host.core.vault.names() == []
        assert list(tomllib.loads(it.host.home.config.read_text())["providers"]) == ["local", "claude"]


async def test_llama_cpp_is_added_with_the_protocol_that_shows_a_cut(tmp_path):
    servers = {"ready": (200, "llama.cpp"), "locked": (401, "llama.cpp"), "other": (200, "nginx")}
    answers = [Raw(status, headers={"server": name}) for status, name in servers.values()]
    async with bench(tmp_path, *answers, None) as it:
        url, notices = f"{it.server.url}/v1", []
        for id in (*servers, "down"):
            notices += (
                await command(it, "add_provider", id=id, entry={"model": "m"}, base_url=url, key=KEY)
            )["notices"]
        await command(
            it, "add_provider", id="chosen", entry={"model": "m", "protocol": "responses"}, base_url=url
        )
        written = tomllib.loads(it.host.home.config.read_text())["providers"]
    assert [each.get("protocol") for each in written.values()][1:] == [
        "chat",
        "chat",
        None,
        None,
        "responses",
    ]
    assert len(notices) == 2 and 'protocol = "chat"' in notices[0]
    assert it.server.paths == ["/v1/models"] * 4


async def test_the_doctor_tries_a_gateway_without_spending(tmp_path):
    async with bench(tmp_path, Raw(200, {"data": []}), Raw(401)) as it:
        for status in ("ok", "problem"):
            rows = await doctor.examine(it.host.core, it.host.caller(it.folder))
            assert [row["status"] for row in rows if row["check"] == "providers"] == [status], json.dumps(
                rows
            )
        assert it.server.paths == ["/v1/models"] * 2


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[providers.a]", "needs a base_url and a model"),
        (f'{GATEWAY}"localhost:11434"', "should start with https:// or http://"),
        (f'{GATEWAY}"https://me:{KEY}@models.invalid"', "holds a login"),
        (f'{GATEWAY}"https://models.invalid"\napi_key = "{KEY}"', "secret set"),
        (f'{GATEWAY}"http://models.invalid"\napi_key = "${{secret:k}}"', "in the clear"),
        (f'{GATEWAY}"https://models.invalid"\ncommand = "x"', "runs no program"),
        (f'{GATEWAY}"https://models.invalid/${{project}}"', "take only"),
        ("[providers.claude]\ndefault = true\n[providers.pi]\ndefault = true", "keep one"),
        ('[providers.stub]\nkind = "pi"', "built-in"),
    ],
)
def test_an_entry_that_cannot_work_is_refused_without_its_key(text, problem):
    with pytest.raises(Refusal, match=problem) as caught:
        parse_config(text, Path("config.toml"))
    assert KEY not in str(caught.value)
