"""Servers that a project's agents used lately start when a client connects."""

import json

import pytest
import tomlkit

from tests.support.keelson import child, faulty
from tests.support.observe import starts
from tests.support.remote import Scripted, serving
from tests.support.waiting import eventually, is_running
from tests.support.wire import text_of

ON = {"warm_servers": 4}


def use(keelson, *ids, **options):
    wire = keelson.connect(**options)
    for id in ids:
        wire.call(f"mcp__{id}__echo", text="hi")
    wire.close()
    eventually(lambda: not running(keelson))


def running(keelson):
    servers = keelson.data("status")["servers"]
    return {server["id"] for server in servers if server["state"] in ("running", "starting")}


@pytest.mark.parametrize("stateless", [False, True])
def test_a_new_host_starts_what_was_used_and_the_first_call_gets_that_process(keelson, stateless):
    keelson.configure({"used": faulty("used"), "unused": faulty("unused")}, host=ON)
    use(keelson, "used", stateless=stateless)
    keelson.stop()
    before = len(starts(keelson, "used"))
    wire = keelson.connect(stateless=stateless)
    wire.tools()
    eventually(lambda: len(starts(keelson, "used")) > before)
    assert running(keelson) == {"used"}
    assert wire.call("mcp__used__echo", text="hi") == "hi"
    assert len(starts(keelson, "used")) == before + 1


def test_only_the_latest_that_the_client_may_call_are_started(keelson):
    servers = {id: faulty(id) for id in ("old", "latest", "denied")}
    servers |= {"off": faulty("off", warm=False), "theirs": faulty("theirs", agents=["codex"])}
    servers["unconfined"] = faulty("unconfined", sandbox=False)
    use(keelson.configure(servers), *servers)
    keelson.configure(servers, host={"warm_servers": 1}, policy={"deny": ["mcp__denied__*"]})
    (elsewhere := keelson.root / "elsewhere").mkdir()
    keelson.connect(cwd=elsewhere)
    assert not running(keelson)
    keelson.connect("--agent", "claude")
    assert eventually(lambda: running(keelson)) == {"latest"}


def test_only_a_server_with_no_state_is_stopped_when_idle(keelson):
    servers = {"called": faulty("called"), "uncalled": faulty("uncalled")}
    servers["pure"] = faulty("pure", keeps_state=False)
    use(keelson.configure(servers), *servers)
    wire = keelson.configure(servers, host=ON | {"idle_minutes": 0.03}).connect()
    for id in ("called", "pure"):
        wire.call(f"mcp__{id}__echo", text="hi")
    eventually(lambda: running(keelson) == {"called"})
    assert not is_running(starts(keelson, "pure")[-1])
    assert wire.call("mcp__pure__echo", text="hi") == wire.call("mcp__uncalled__echo", text="hi") == "hi"


def connect_after_a_given_up_start(keelson, first):
    """The server runs this code first. Returns a client, and the questions that it is asked."""
    script, fault_server = keelson.root / "code" / "server.py", faulty("s")["args"][1]
    script.parent.mkdir()
    script.write_text(f"{first}\nimport runpy\nrunpy.run_path({fault_server!r}, run_name='__main__')\n")
    keelson.configure({"s": child(script, "s", sandbox={"read": [fault_server]})}, host=ON)
    use(keelson, "s")
    log, asked = keelson.home / "logs" / "s.log", []
    eventually(lambda: log.read_text().count(" started") == log.read_text().count("was stopped"))
    before = log.read_text().count("was stopped")
    wire = keelson.connect()
    wire.answer = lambda request: asked.append(request) or {"action": "cancel"}
    eventually(lambda: log.read_text().count("was stopped") > before)
    wire.tools()
    assert not asked
    return wire, asked


def test_a_denial_at_a_warm_start_is_asked_and_told_at_the_first_call(keelson):
    notes = keelson.user_file("notes/a")
    wire, asked = connect_after_a_given_up_start(keelson, f"try: open({str(notes)!r})\nexcept OSError: pass")
    assert str(notes) in text_of(wire.result("mcp__s__echo", text="hi"))
    assert len(asked) == 1


def test_a_servers_own_question_waits_for_the_first_call(keelson):
    form = {"message": "Log in?", "requestedSchema": {"type": "object", "properties": {}}}
    question = json.dumps({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": form})
    wire, asked = connect_after_a_given_up_start(keelson, f"print({question!r}, flush=True)")
    assert wire.call("mcp__s__echo", text="hi") == "hi"
    assert [request["params"]["message"] for request in asked] == ["Log in?"]


def test_a_profile_or_a_single_endpoint_starts_only_its_own(keelson):
    servers = {id: faulty(id) for id in "abc"}
    use(keelson.configure(servers), *servers)
    profiles = {"narrow": {"servers": ["a", "b"], "disabled_tools": ["mcp__b__*"]}}
    keelson.configure(servers, host=ON, profiles=profiles).connect("--profile", "narrow")
    assert eventually(lambda: running(keelson)) == {"a"}
    keelson.connect("--only", "c")
    assert eventually(lambda: running(keelson) - {"a"}) == {"c"}


def test_a_projects_server_starts_only_while_it_is_trusted(keelson):
    (folder := keelson.project / ".keelson").mkdir()
    (folder / "config.toml").write_text(tomlkit.dumps({"servers": {"its": faulty("its")}}))
    keelson.configure(servers := {"mine": faulty("mine")}).data("trust")
    use(keelson, "mine", "its")
    keelson.configure(servers, host=ON).connect()
    eventually(lambda: running(keelson) == {"mine", "its"})
    keelson.data("trust", "--revoke")
    keelson.stop()
    keelson.connect()
    assert eventually(lambda: running(keelson)) == {"mine"}


def test_a_remote_server_is_connected_ahead_unless_it_has_a_helper(keelson):
    with serving(remote := Scripted()) as address:
        servers = {"plain": {"url": f"http://{address}/plain"}}
        servers["helped"] = {"url": f"http://{address}/helped", "headers_helper": "echo {}"}
        use(keelson.configure(servers), *servers)
        wire = keelson.configure(servers, host=ON).connect()
        eventually(lambda: running(keelson) == {"plain"})
        sessions = set(remote.sessions)
        assert wire.call("mcp__plain__echo", text="hi") == "hi"
        assert remote.all("tools/call")[-1].headers["mcp-session-id"] in sessions
