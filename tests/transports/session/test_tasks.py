"""MCP tasks, between clients and servers of both protocol versions."""

import pytest

from tests.support.keelson import child
from tests.support.observe import recorded
from tests.support.programs import everything
from tests.support.waiting import eventually
from tests.support.web import Web, reply, request
from tests.support.wire import CAPABILITIES, text_of

WITH_TASKS = CAPABILITIES | {"extensions": {"io.modelcontextprotocol/tasks": {}}}
RELATED = "io.modelcontextprotocol/related-task"
CONFIRMED = {"action": "accept", "content": {"ok": True}}
SECRET = "Zq7xW2pL9vKd4RtY8mNb"

either_server = pytest.mark.parametrize("server", ["--handshake", "--stateless"])


def start_task(wire, tool, **arguments):
    params = {"name": f"mcp__jobs__{tool}", "arguments": arguments}
    if wire.envelope:
        return {"taskId": wire.request("tools/call", params)["taskId"]}
    return {"taskId": wire.request("tools/call", params | {"task": {}})["task"]["taskId"]}


def reaches(wire, task, status):
    return eventually(lambda: (found := wire.request("tasks/get", task))["status"] == status and found)


def error_of(wire, method, params):
    return wire.reply(wire.send(method, params))["error"]


@either_server
def test_a_client_without_tasks_gets_the_result_of_a_task_only_tool(keelson, server):
    keelson.configure({"jobs": child("conformance_server.py", server)})
    wire = keelson.connect()
    asked = []
    wire.answer = lambda request: asked.append(request["params"]) or CONFIRMED

    result = wire.reply(wire.start("mcp__jobs__confirm_delete", filename="a.txt"))["result"]

    assert '"ok": true' in text_of(result)
    assert "_meta" not in result and ["_meta" in params for params in asked] == [False]
    assert wire.heard("progress")[0]["message"].startswith("It is ")
    assert "always fails" in wire.refused("mcp__jobs__failing_job")
    assert keelson.connect(stateless=True).call("mcp__jobs__task_only", value="done") == "done"


@either_server
def test_a_handshake_client_runs_a_task(keelson, server):
    keelson.configure({"jobs": child("conformance_server.py", server)}, vault={"backend": "file"})
    keelson.data("secret", "set", "key", input=SECRET)
    wire = keelson.connect("--only", "jobs")
    assert wire.opening["capabilities"]["tasks"]["requests"] == {"tools": {"call": {}}}
    listed = {tool["name"]: tool for tool in wire.tools()}
    assert listed["task_only"]["execution"] == {"taskSupport": "optional"}
    wire, asked = keelson.connect(), []
    wire.answer = lambda request: asked.append(request["params"]["_meta"][RELATED]) or CONFIRMED

    task = start_task(wire, "confirm_delete", filename=SECRET)
    reaches(wire, task, "input_required")
    result = wire.request("tasks/result", task)

    assert '"ok": true' in text_of(result) and SECRET not in text_of(result)
    assert asked == [task] == [result["_meta"][RELATED]]
    assert [each["status"] for each in wire.request("tasks/list")["tasks"]] == ["completed"]
    assert error_of(wire, "tasks/cancel", task)["code"] == -32602
    reaches(wire, broken := start_task(wire, "protocol_error_job"), "failed")
    assert "The job broke." in error_of(wire, "tasks/result", broken)["message"]


@either_server
def test_a_stateless_client_runs_a_task(keelson, server):
    keelson.configure({"jobs": child("conformance_server.py", server)}, vault={"backend": "file"})
    keelson.data("secret", "set", "key", input=SECRET)
    wire = keelson.spawn().discover(WITH_TASKS)

    task = start_task(wire, "confirm_delete", filename=SECRET)
    (key,) = reaches(wire, task, "input_required")["inputRequests"]
    wire.request("tasks/update", task | {"inputResponses": {key: CONFIRMED}})
    text = text_of(reaches(wire, task, "completed")["result"])

    assert '"ok": true' in text and SECRET not in text
    assert [call["status"] for call in recorded(keelson, "mcp__jobs__confirm_delete")] == ["ok"]


@either_server
def test_cancelling_or_timing_out_cancels_the_servers_task(keelson, server):
    keelson.configure({"jobs": child("conformance_server.py", server, timeout=2)})
    wire = keelson.spawn().discover(WITH_TASKS)

    wire.request("tasks/cancel", cancelled := start_task(wire, "slow_compute", seconds=600))
    slow = start_task(wire, "slow_compute", seconds=600)

    reaches(wire, cancelled, "cancelled")
    assert "timed out" in text_of(reaches(wire, slow, "completed")["result"])
    eventually(lambda: wire.data("mcp__jobs__task_statuses") == ["cancelled", "cancelled"])
    statuses = [call["status"] for call in recorded(keelson, "mcp__jobs__slow_compute")]
    assert statuses == ["cancelled", "timeout"]


def test_a_task_is_hidden_from_other_sessions_and_ends_with_its_own(keelson):
    keelson.configure({"jobs": child("conformance_server.py", share="user")})
    wire, other = keelson.connect(), keelson.connect()
    task = start_task(wire, "slow_compute", seconds=600)
    eventually(lambda: other.data("mcp__jobs__task_statuses") == ["working"])

    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert error_of(other, method, task)["code"] == -32602
    assert other.request("tasks/list") == {"tasks": []}
    wire.close()
    eventually(lambda: other.data("mcp__jobs__task_statuses") == ["cancelled"])


def test_stateless_http_callers_share_a_task_only_within_one_project_and_profile(keelson):
    keelson.configure({"jobs": child("conformance_server.py")}, profiles={"work": {"servers": ["jobs"]}})
    project = keelson.data("project", "add", keelson.project)["name"]
    meta = {"io.modelcontextprotocol/clientCapabilities": WITH_TASKS}
    with Web(keelson) as web:
        call = request("tools/call", name="mcp__jobs__task_only", arguments={"value": "x"}, _meta=meta)
        id = reply(web.stateless(call))["result"]["taskId"]

        def get(path):
            message = request("tasks/get", taskId=id, _meta=meta)
            return reply(web.stateless(message, {"Mcp-Name": id}, f"/api/mcp{path}"))

        eventually(lambda: get("")["result"]["status"] == "completed")
        for path in (f"?project={project}", "?profile=work", "?agent=codex", "/servers/jobs"):
            assert "another client" in get(path)["error"]["message"]


@pytest.mark.slow
def test_the_example_servers_research_tool_answers_a_plain_call(keelson):
    keelson.configure({"demo": everything()})
    wire = keelson.connect()
    wire.answer = lambda request: {"action": "accept", "content": {"interpretation": "snake"}}

    report = wire.call("mcp__demo__simulate-research-query", topic="python", ambiguous=True)

    assert "Research Report: python (snake)" in report
