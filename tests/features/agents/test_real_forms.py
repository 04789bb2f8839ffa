"""What Claude Code and Codex do with a sandbox's question, when they have a user and when they have none."""

import tomllib

import pytest

from tests.support.agents import attend_agent, run_agent, stdio_entry
from tests.support.keelson import child
from tests.support.model import ScriptedModel, Use, use_once

WRITE = "G['runs'] = G.get('runs', 0) + 1; open('report.txt', 'w').write('x'); r = f'{G[\"runs\"]} run'"
COMMAND = "keelson-mcp grant s --read '${project}'"
both = pytest.mark.parametrize("agent", ["claude", "codex"])


@pytest.fixture
def keelson(keelson):
    keelson.configure({"s": child("snippet_server.py")}).data("tools")
    return keelson


def entry(keelson, agent):
    return stdio_entry(keelson, **({"required": True} if agent == "codex" else {}))


def sandbox(keelson):
    return tomllib.loads(keelson.config.read_text())["servers"]["s"]["sandbox"]


def answers(keelson):
    return keelson.data("ledger", "list", "--tool", "sandbox.answered")["calls"]


@both
def test_the_user_allows_it_and_the_held_call_goes_on(keelson, agent):
    reply = {"action": "accept", "content": {"allow": "always"}}
    with ScriptedModel(use_once("mcp__s__run", code=WRITE)) as model:
        ((message, schema),) = attend_agent(agent, keelson, model, entry(keelson, agent), reply)

    assert message.startswith(f"s wants to write in this project, {keelson.project}.")
    assert set(schema["properties"]["allow"]["enum"]) == {"always", "this project", "no"}
    (result,) = model.results
    assert "1 run" in result and "denied" not in result
    assert (keelson.project / "report.txt").read_text() == "x"
    assert sandbox(keelson)["write"] == ["${project}"]
    (answer,) = answers(keelson)
    assert answer["actor"].startswith("human:")


@both
def test_the_form_for_reading_can_add_writing(keelson, agent):
    reply = {"action": "accept", "content": {"allow": "this project", "write": True}}
    with ScriptedModel(use_once("mcp__s__run", code=f"os.listdir(); {WRITE}")) as model:
        ((_, schema),) = attend_agent(agent, keelson, model, entry(keelson, agent), reply)

    assert schema["properties"]["write"]["type"] == "boolean"
    assert (keelson.project / "report.txt").exists()
    assert list(sandbox(keelson)["projects"].values()) == [{"write": ["${project}"]}]


@both
@pytest.mark.parametrize("tool", ["run", "structured", "promised"])
def test_with_no_user_nothing_is_settled_and_the_model_gets_the_command(keelson, agent, tool):
    """The server hides the denial and reports success. Both agents prefer a structured value to text."""
    before = keelson.config.read_text()
    with ScriptedModel(use_once(f"mcp__s__{tool}", code="import glob; r = glob.glob('*')")) as model:
        session = run_agent(agent, keelson, model, entry(keelson, agent))

    (result,) = model.results
    assert "denied listing" in result and COMMAND in result, session.output
    assert session.successes == (tool != "promised")
    assert (keelson.config.read_text(), answers(keelson)) == (before, [])
    assert [row["grant"] for row in keelson.data("grant", "s")["denied"]] == [COMMAND]


def test_codex_has_every_tool_in_a_new_project_while_a_server_is_still_starting(keelson):
    (gate := keelson.root / "gate").mkdir()
    wait = f"import time\nwhile os.path.exists('{gate}/shut'): time.sleep(0.02)"
    keelson.configure({"s": child("snippet_server.py", wait, sandbox={"read": [str(gate)]})})
    (known := keelson.root / "known").mkdir()
    keelson.data("tools", cwd=known)
    keelson.stop()
    (gate / "shut").touch()

    def script(turn):
        (gate / "shut").unlink(missing_ok=True)
        return "Done." if turn.results else Use("mcp__keelson.mcp__s__run", {"code": "r = os.getcwd()"})

    # `required` takes Codex's limit of one second out of the test. The server cannot start before the turn.
    with ScriptedModel(script) as model:
        session = run_agent("codex", keelson, model, entry(keelson, "codex"))

    wanted = {f"mcp__keelson.mcp__s__{tool}" for tool in ("run", "structured", "promised")}
    assert wanted <= set(model.turns[0].tools), session.output
    assert str(keelson.project) in model.results[0]
