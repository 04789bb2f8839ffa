"""A feature is left out by deleting its line of host.py, and the rest go on working."""

import re
import sys
import types
from pathlib import Path

import pytest

from keelson_mcp import Refusal, host
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Call
from tests.support.keelson import FIXTURES

pytestmark = pytest.mark.anyio

SOURCE = Path(host.__file__).read_text("utf-8")
CONFIG = f"""
search.model = false
expose.scripts = true
vault.backend = "file"
servers.lab = {{ command = "{sys.executable}", args = ["{FIXTURES / "fault_server.py"}", "lab"] }}
"""
WORKFLOW = "name: hello\ndescription: Greets.\nnodes:\n  - id: greet\n    bash: echo hello\n"
USES = {
    "ribs": ("mcp__host__list_ribs", {}),
    "servers": ("mcp__lab__echo", {"text": "hi"}),
    "agents": ("mcp__host__disconnect", {"clients": []}),
    "admin": ("mcp__host__doctor", {}),
    "workflows": ("mcp__workflow__run", {"name": "hello"}),
    "canvas": ("mcp__host__canvases", {}),
    "approvals": ("mcp__host__approval_list", {}),
    "chat": ("mcp__host__chat_list", {}),
    "memory": ("mcp__mem__recall", {"query": "tides"}),
    "models": ("mcp__host__list_providers", {}),
    "discovery": ("mcp__host__docs", {}),
    "code": ("mcp__code__map", {}),
    "scripts": ("mcp__host__run_script", {"code": "1 + 1"}),
    "schedules": ("mcp__host__schedule_list", {}),
}


def host_without(feature, keelson):
    source, deleted = re.subn(rf'^    "{feature}",\n', "", SOURCE, flags=re.MULTILINE)
    assert deleted == 1
    edited = types.ModuleType("edited_host")
    exec(source, edited.__dict__)
    (keelson.home / "workflows").mkdir(parents=True)
    (keelson.home / "workflows" / "hello.yaml").write_text(WORKFLOW)
    (keelson.home / "config.toml").write_text(CONFIG)
    return edited.Host(keelson.home)


def test_every_feature_is_plugged_in_and_tried_here():
    packages = {path.parent.name for path in Path(host.__file__).parent.glob("features/*/feature.py")}
    assert packages == set(host.FEATURES) == set(USES)


@pytest.mark.parametrize("left_out", host.FEATURES)
async def test_only_the_feature_whose_line_is_deleted_is_gone(left_out, keelson):
    gone = {}
    async with host_without(left_out, keelson) as edited:
        operator = Caller("operator", "test", edited.caller(keelson.project).project, keelson.env)
        for feature, (tool, arguments) in USES.items():
            try:
                result = await edited.core.executor.call(Call(tool, arguments, operator))
            except Refusal as refusal:
                gone[feature] = refusal.code
            else:
                assert not result.get("isError") and "The check failed" not in str(result)
    assert gone == {left_out: "unknown_tool"}


async def test_a_feature_that_needs_a_missing_one_says_so(keelson):
    async with host_without("models", keelson) as edited:
        with pytest.raises(Refusal, match="without the feature 'models'"):
            await edited.turn("Hello.")
