import json
import re
import subprocess

from tests.support import ROOT
from tests.support.waiting import eventually
from tests.support.workflow_files import approval, bash, save

DOUBLE = {
    "expose": True,
    "inputs": {"n": {"type": "integer"}},
    "returns": {"twice": {"value": "$calc.output", "type": "integer"}},
}


def test_a_file_becomes_a_typed_tool_of_its_project_alone(keelson):
    keelson.data("trust", "--yes")
    agent, stranger = keelson.connect(), keelson.connect(cwd=keelson.user_home)
    assert "mcp__flow__double" not in agent.names()
    path = save(
        keelson.project / ".keelson", "double", bash("calc", "echo $((KEELSON_INPUTS_n * 2))"), **DOUBLE
    )
    agent.hear("tools/list_changed")
    [tool] = [tool for tool in agent.tools() if tool["name"] == "mcp__flow__double"]
    assert tool["inputSchema"]["required"] == ["n"]
    assert tool["outputSchema"]["properties"] == {"twice": {"type": "integer"}}
    assert agent.result("mcp__flow__double", n=21)["structuredContent"] == {"twice": 42}
    assert "integer" in agent.refused("mcp__flow__double", n="many")
    assert "Unknown tool" in stranger.refused("mcp__flow__double", n=1)
    path.unlink()
    agent.hear("tools/list_changed", 2)
    assert "mcp__flow__double" not in agent.names()


def test_a_tool_node_waits_through_an_approval(keelson):
    save(keelson.home, "inner", approval(), expose=True)
    save(keelson.home, "outer", {"id": "call", "tool": "mcp__flow__inner"}, expose=True)
    agent = keelson.connect()
    call = agent.start("mcp__flow__outer")
    inner = eventually(
        lambda: [r for r in keelson.data("workflow", "runs")["runs"] if r["status"] == "paused"]
    )
    keelson.data("workflow", "respond", inner[0]["id"], "--approve", "--text", "fine")
    assert agent.reply(call)["result"]["content"] == [{"type": "text", "text": "fine"}]


def test_failure_and_recursion_are_errors(keelson):
    save(keelson.home, "ouroboros", {"id": "again", "tool": "mcp__flow__ouroboros"}, expose=True)
    run = json.loads(keelson.connect().refused("mcp__flow__ouroboros"))
    assert run["status"] == "failed"
    assert "more than 16 calls deep" in run["error"]


def test_the_guides_first_workflow(keelson):
    guide = (ROOT / "docs" / "workflows.md").read_text()
    (keelson.home / "workflows").mkdir()
    (keelson.home / "workflows" / "todos.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])
    (keelson.project / "a").write_text("TODO\nTODO\n")
    subprocess.run("git init -q && git add a", shell=True, cwd=keelson.project, env=keelson.env, check=True)
    agent = keelson.connect()
    run = agent.data("mcp__flow__todos")["unfinished_run"]
    assert run["pauses"][0]["artifacts"][0].endswith("/found.txt")
    assert keelson.data("workflow", "respond", run["id"], "--approve")["result"] == {"lines": 2}
