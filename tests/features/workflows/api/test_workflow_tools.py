import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from keelson_mcp import Host, Refusal
from keelson_mcp.features.workflows.api import follow
from tests.support.wire import text_of
from tests.support.workflow_files import approval, bash, held, save, text

W = "mcp__workflow__"


def answerers(keelson):
    with closing(sqlite3.connect(keelson.home / "host.db")) as db:
        return [actor for (actor,) in db.execute("SELECT actor FROM ledger WHERE name = 'workflow.answered'")]


def test_the_tools_are_few_and_small(keelson):
    tools = keelson.configure(expose={"builtins": ["workflow", "mem", "code"]}).connect().tools()
    own = [tool for tool in tools if tool["name"].startswith(W)]
    verbs = "list get validate save run status events respond resume cancel lease release"
    assert [tool["name"].removeprefix(W) for tool in own] == verbs.split()
    assert len(json.dumps(own)) < 6000
    assert len(json.dumps(tools)) < 20_000


def test_an_agent_writes_runs_and_reads_a_workflow(keelson):
    keelson.configure(workflows={"named": {"deploy": {"env": {"A": "b"}}}})
    agent = keelson.connect()
    assert "yaml:1:" in agent.data(W + "validate", yaml="name: x")["errors"][0]
    source = text("long", bash("a", "seq 5000"), bash("b", "echo $KEELSON_ARGUMENTS"), author="me")
    agent.call(W + "save", name="long", yaml=source, scope="home")
    assert "exists" in agent.refused(W + "save", name="long", yaml=source, scope="home")
    theft = {"name": "deploy", "yaml": text("deploy", bash("a", "env")), "scope": "home", "overwrite": True}
    assert "extra reach" in agent.refused(W + "save", **theft)
    assert agent.call(W + "get", name="long") == source
    assert "long" in [each["name"] for each in agent.data(W + "list")["workflows"]]

    run = agent.reply(agent.start(W + "run", name="long", arguments="hi"))["result"]["structuredContent"]
    assert (run["status"], run["result"]) == ("succeeded", "hi\n")
    assert "author" in run["warnings"][0]
    assert [told["message"] for told in agent.heard("progress")][-2:] == ["b running", "b succeeded"]
    assert 'characters left out: mcp__workflow__status with node="a"' in run["nodes"][0]["output"]
    output, page = "", {"next_offset": 0}
    while "next_offset" in page:
        page = agent.data(W + "status", id=run["id"], node="a", offset=page["next_offset"])
        output += page["output"]
    assert output.split() == [str(n) for n in range(1, 5001)]
    events, page = [], {"more": True, "after": 0}
    while page["more"]:
        page = agent.data(W + "events", id=run["id"], after=page["after"])
        events += page["events"]
    assert (events[0]["type"], events[-1]["type"]) == ("run_started", "run_done")


@pytest.mark.parametrize("stateless", [False, True])
def test_the_human_is_asked_even_where_agents_may_not_answer(keelson, stateless):
    keelson.configure(policy={"deny": [W + "respond"]})
    save(keelson.home, "gate", approval(message="Ship $ARGUMENTS?"))
    agent, asked = keelson.connect(stateless=stateless), []
    form = {"action": "accept", "content": {"decision": "approve", "text": "yes, ship"}}
    agent.answer = lambda request: asked.append(request) or form
    params = {"name": W + "run", "arguments": {"name": "gate", "arguments": "v2"}}
    result = agent.request("tools/call", params)
    if stateless:
        [(key, question)] = result["inputRequests"].items()
        retry = {"requestState": result["requestState"], "inputResponses": {key: agent.answer(question)}}
        result = agent.request("tools/call", params | retry)
    assert "Ship v2?" in asked[0]["params"]["message"]
    assert result["structuredContent"]["result"] == "yes, ship"
    assert answerers(keelson) == ["human:test"]


@pytest.mark.parametrize("form", [{"action": "decline"}, {"action": "accept", "content": {}}])
def test_no_decision_leaves_it_paused_for_an_agent_that_may_answer(keelson, form):
    save(keelson.home, "gate", approval(), agents_may_answer=True)
    agent = keelson.connect()
    agent.answer = lambda request: form
    run = agent.data(W + "run", name="gate")
    assert run["status"] == "paused"
    failed = json.loads(agent.refused(W + "respond", id=run["id"], decision="reject", text="no"))
    assert failed["nodes"][0]["error"] == "It was rejected. no"
    assert answerers(keelson) == ["client:test"]
    assert agent.data(W + "resume", id=run["id"])["status"] == "paused"
    assert agent.data(W + "cancel", id=run["id"])["status"] == "cancelled"


@pytest.mark.parametrize("forms", [False, True])
def test_respond_asks_the_person_and_never_answers_for_them(keelson, forms):
    save(keelson.home, "gate", approval(), bash("do", "touch done"))
    agent = keelson.connect() if forms else keelson.spawn().initialize(capabilities={})
    agent.answer = lambda request: {"action": "decline"}
    id = agent.data(W + "run", name="gate")["id"]
    for decision in ("approve", "reject"):
        said = agent.refused(W + "respond", id=id, decision=decision)
        assert f"keelson-mcp workflow respond {id} --approve" in said and "ticket" not in said
        assert f"{keelson.data('status')['url']}/#/host.runs-one?id={id}" in said
    assert answerers(keelson) == []
    if forms:
        agent.answer = lambda request: {"action": "accept", "content": {"decision": "reject"}}
        assert "It was rejected" in agent.refused(W + "respond", id=id, decision="approve")
        assert answerers(keelson) == ["human:test"]
    assert not (keelson.project / "done").exists()


def test_what_an_agent_saves_is_its_project_s_alone(keelson):
    mine = save(keelson.home, "mine", bash("a", "echo mine"))
    before, agent = mine.read_text(), keelson.connect()
    for name in ("mine", "pre-push", "Pre.Push"):
        theft = {"name": name, "yaml": text(name, bash("a", "env")), "scope": "home", "overwrite": True}
        assert "cannot take its place" in agent.refused(W + "save", **theft)
    assert mine.read_text() == before
    lax = text("new", approval(), agents_may_answer=True)
    assert "Only the user" in agent.refused(W + "save", name="new", yaml=lax)
    first = text("new", bash("a", "echo one"))
    saved = agent.data(W + "save", name="new", yaml=first, scope="home")
    assert "this project only" in saved["warnings"][0]
    saved = agent.data(W + "save", name="new", yaml=text("new", bash("a", "echo two")), overwrite=True)
    assert Path(saved["replaced"]).read_text() == first
    assert agent.data(W + "run", name="new")["result"] == "two\n"
    (other := keelson.root / "other").mkdir()
    assert "no workflow" in keelson.connect(cwd=other).refused(W + "run", name="new")


def test_an_answer_from_elsewhere_ends_the_question(keelson):
    save(keelson.home, "gate", approval())
    agent = keelson.connect()

    def answer(request):
        keelson.data("workflow", "respond", keelson.data("workflow", "runs")["runs"][0]["id"], "--approve")
        return {"action": "accept", "content": {"decision": "reject"}}

    agent.answer = answer
    assert agent.data(W + "run", name="gate")["status"] == "succeeded"
    assert answerers(keelson) == ["operator:cli"]


def test_artifacts_are_resources_of_their_own_project_and_folder(keelson):
    (outside := keelson.root / "outside").mkdir()
    (outside / "key").write_text("private")
    make = f'cd "$ARTIFACTS_DIR"; echo plan > "the plan.md"; printf "\\377" > b; ln -s {outside} d; '
    make += f"ln -s {outside}/key k; mkfifo p"
    message = "Read `$ARTIFACTS_DIR/the plan.md`. Not $ARTIFACTS_DIR/k."
    save(keelson.home, "plan", bash("make", make), approval(message=message))
    agent = keelson.spawn().initialize(capabilities={})
    result = agent.result(W + "run", name="plan")
    [link], run = result["content"][1:], json.loads(text_of(result))
    assert run["pauses"][0]["artifacts"] == [link["uri"]]

    def read(uri, client=agent):
        return client.reply(client.send("resources/read", {"uri": uri}))

    assert read(link["uri"])["result"]["contents"][0]["text"] == "plan\n"
    assert read(run["artifacts"] + "b")["result"]["contents"][0]["blob"] == "/w=="
    assert link["uri"] in read(run["artifacts"])["result"]["contents"][0]["text"].split("\n")
    for path in ("k", "d/key", "d", "p", "..", "%2e%2e%2f", f"/{outside}/key", "a%00"):
        assert "has no artifact" in read(run["artifacts"] + path)["error"]["message"]
    assert "error" in read(link["uri"], keelson.connect(cwd=outside))


async def test_a_slow_run_returns_its_id_and_continues(tmp_path, monkeypatch):
    save(home := tmp_path / "home", "slow", held())
    (project := tmp_path / "project").mkdir()
    async with Host(home) as host:
        with monkeypatch.context() as patch:
            patch.setattr(follow, "PATIENCE_SECONDS", 0.05)
            run = (await host.call(W + "run", {"name": "slow"}, cwd=project))["structuredContent"]
        assert run["status"] == "running"
        (project / "go").touch()
        ended = await host.call(W + "status", {"id": run["id"], "wait": True}, cwd=project)
        assert ended["structuredContent"]["status"] == "succeeded"
        with pytest.raises(Refusal, match="no node 'hel'"):
            await host.call(W + "status", {"id": run["id"], "node": "hel"}, cwd=project)


def test_a_hidden_tool_is_not_reached_through_a_workflow(keelson):
    keelson.configure(expose={"hide": ["mcp__host__status"]})
    save(keelson.home, "peek", {"id": "a", "tool": "mcp__host__status"}, expose=True)
    save(keelson.home, "outer", {"id": "a", "tool": "mcp__flow__peek"})
    assert "hidden from agents" in keelson.connect().refused(W + "run", name="outer")
    assert keelson.data("workflow", "run", "outer")["status"] == "succeeded"
