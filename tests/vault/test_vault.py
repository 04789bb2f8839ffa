"""What both backends share, on the file backend."""

import asyncio
import subprocess
import sys

import pytest

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.admin.commands.secrets import declare
from keelson_mcp.settings.home import Home
from keelson_mcp.vault.vault import MAX_VALUE_BYTES, Vault


@pytest.fixture
def vault(tmp_path):
    return Vault(Home(tmp_path), lambda: "file")


async def test_secrets_set_at_once_all_reach_one_private_file(vault, tmp_path):
    values = {f"rib_é.{n}-x": f' "quoted"\\n\r\n🔑{n} ' for n in range(10)}
    await asyncio.gather(*(vault.set(name, value, {}) for name, value in values.items()))
    later = Vault(Home(tmp_path), lambda: "file")
    assert {name: await later.get(name, {}) for name in later.names()} == values
    assert later.held == set(values.values())
    assert [(f.name, f.stat().st_mode & 0o777) for f in tmp_path.iterdir()] == [("secrets.json", 0o600)]


async def test_an_unknown_secret_names_the_command(vault):
    with pytest.raises(Refusal, match="`keelson-mcp secret set github`") as refused:
        await vault.get("github", {})
    assert refused.value.code == "unknown_secret"
    with pytest.raises(Refusal, match="no secret named github"):
        await vault.remove("github", {})


async def test_replaced_and_removed_values_stay_held(vault, tmp_path):
    seen = []
    vault.changed.subscribe(lambda: seen.append(vault.names()))
    await vault.set("a", "first", {})
    await vault.set("a", "second", {})
    await vault.remove("a", {})
    assert seen == [["a"], ["a"], []]
    assert vault.held == {"first", "second"}
    assert "second" not in (tmp_path / "secrets.json").read_text()


def test_held_is_a_new_object_only_when_it_grows(vault):
    before = vault.held
    vault.hold("token")
    after = vault.held
    vault.hold("token")
    vault.hold("")
    assert (before, after) == (set(), {"token"})
    assert vault.held is after


async def test_a_write_outlasts_its_callers_cancellation(vault):
    written = asyncio.Event()
    vault.changed.subscribe(written.set)
    writing = asyncio.create_task(vault.set("oauth", "rotated", {}))
    await asyncio.sleep(0)
    writing.cancel()
    await asyncio.wait_for(written.wait(), 30)
    assert await vault.get("oauth", {}) == "rotated"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("", "hunter2"),
        ("a=hunter2", "hunter2"),
        ("a\n", "hunter2"),
        ("a", ""),
        ("a", "hunter2\0"),
        ("a", "hunter2\udc80"),
        pytest.param("a", "hunter2" + "é" * (MAX_VALUE_BYTES // 2), id="long"),
    ],
)
async def test_bad_input_is_refused_without_being_repeated(vault, name, value):
    with pytest.raises(Refusal) as refused:
        await vault.set(name, value, {})
    assert refused.value.code == "bad_arguments"
    assert "hunter2" not in str(refused.value)
    assert (vault.names(), vault.held) == ([], set())


async def test_a_file_saved_on_windows_is_read(vault, tmp_path):
    (tmp_path / "secrets.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": "token"\r\n}\r\n')
    assert await vault.get("a", {}) == "token"


@pytest.mark.parametrize("content", [b'{"a": "hunter2",}', b'{"a": ["hunter2"]}', b"hunter2\xff"])
async def test_a_damaged_file_is_neither_quoted_nor_overwritten(vault, tmp_path, content):
    (tmp_path / "secrets.json").write_bytes(content)
    with pytest.raises(Refusal, match=r"Cannot read .*secrets\.json") as refused:
        await vault.set("b", "token", {})
    assert "hunter2" not in str(refused.value)
    assert (tmp_path / "secrets.json").read_bytes() == content


async def test_the_commands_are_operator_only_and_return_no_value(vault):
    rib = Rib("host")
    declare(rib, vault)

    async def command(command_name, **arguments):
        context = RibContext(Call(command_name, arguments, Caller("operator", "test", None, {})), None)
        return (await rib.tools[command_name].invoke(context, arguments))["structuredContent"]

    assert await command("secret_set", name="a", value="token") == {"name": "a", "backend": "file"}
    assert await command("secret_list") == {"names": ["a"], "backend": "file"}
    assert await command("secret_remove", name="a") == {"name": "a", "backend": "file"}
    assert all(declared.operator_only for declared in rib.tools.values())
    assert rib.tools["secret_set"].unrecorded == ("value",)


def test_the_host_does_not_import_keyring():
    check = "import sys, keelson_mcp.features.admin.commands.secrets; sys.exit('keyring' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
