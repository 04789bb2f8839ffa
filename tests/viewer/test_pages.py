import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from keelson_mcp import Host, Refusal
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Call
from keelson_mcp.contract.views import parse_view
from keelson_mcp.features.servers import memory_use

OPERATOR = Caller("operator", "viewer", None, {})


async def look(host, block, /, **arguments):
    result = await host.core.executor.call(Call(f"mcp__host__{block}", arguments, OPERATOR))
    return parse_view(result["structuredContent"])


async def test_no_agent_has_the_pages_and_reading_them_is_not_recorded(tmp_path):
    async with Host(tmp_path) as host:
        for block in ("servers", "tools", "chain", "calls"):
            await look(host, block)
        assert (await look(host, "calls")).rows == []
        listed = {tool["name"] for tool in await host.tools()}
        rib = host.core.registry.ribs()["host"]
        for block in rib.manifest.blocks.values():
            assert not listed & {
                rib.names[name] for name in (block.read, *(a.tool for a in block.actions.values())) if name
            }


async def test_an_edited_ledger_is_shown_as_not_verified(tmp_path):
    async with Host(tmp_path) as host:
        await host.call("mcp__host__status")
        assert (await look(host, "chain")).items[0].badge.text == "verified"
        with closing(sqlite3.connect(host.home.database)) as db, db:
            db.execute("UPDATE ledger SET actor = 'client:other' WHERE id = 1")
        [verdict] = (await look(host, "chain")).items
    assert verdict.badge.text == "not verified"
    assert "row 1" in verdict.title


async def test_an_unconfined_server_is_not_passed_off_as_confined(tmp_path):
    (tmp_path / "config.toml").write_text('[servers.loose]\ncommand = "true"\nsandbox = false\n')
    async with Host(tmp_path) as host:
        stats, cards = (await look(host, "servers")).sections
    assert stats.items[-1].tone == cards.items[0].fields["Sandbox"].tone == "warn"


async def test_a_command_cannot_be_tried_as_a_tool(tmp_path):
    async with Host(tmp_path) as host:
        with pytest.raises(Refusal, match="an operator command, not a tool"):
            await look(host, "tool_call", name="mcp__host__stop", arguments={})
        assert not host.core.stopping.is_set()


async def test_the_manual_s_rib_works(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "viewer.md").read_text()
    module = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], module)
    async with Host(tmp_path, ribs=[module["rib"]]) as host:
        await host.call("mcp__notes__notes_add", {"text": "ahoy"})
        board = parse_view((await host.call("mcp__notes__notes"))["structuredContent"])
    assert [row.title for row in board.sections[0].items] == ["ahoy"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_server_s_memory_includes_its_descendants():
    hog = "held = b'x' * 50_000_000; print(flush=True); input()"
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, hog]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        size = memory_use.measure(os.getpid(), [shell.pid])[shell.pid]
        shell.communicate(b"\n")
    assert size > 50_000_000
    assert shell.pid not in memory_use.measure(os.getpid(), [shell.pid])
