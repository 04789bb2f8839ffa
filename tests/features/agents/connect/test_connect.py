"""`connect` and `disconnect` as a user runs them, and the real agents after each."""

import json
import subprocess
import sys
import tomllib

import pytest
import tomlkit

from keelson_mcp.features.agents.importing.history import fingerprint
from keelson_mcp.transports.stdio import startup_cache_file
from keelson_mcp.transports.stdio.selection import Selection
from tests.support.agents import AGENTS, run_agent
from tests.support.keelson import FIXTURES, faulty
from tests.support.model import ScriptedModel, use_once
from tests.support.observe import recorded
from tests.support.programs import npm_program

TOKEN = "ghp_" + "a1B2c3D4e5" * 4
ECHO = "mcp__alpha__echo"
CLAUDE, CODEX, COPILOT = ".claude.json", ".codex/config.toml", ".copilot/mcp-config.json"
SETTINGS = ".claude/settings.json"


def server(tag, *faults, **keys):
    return {"command": sys.executable, "args": [str(FIXTURES / "fault_server.py"), tag, *faults], **keys}


def write(keelson, name, document):
    file = keelson.user_home / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"# mine\n{tomlkit.dumps(document)}" if name == CODEX else json.dumps(document, indent=2))
    return file


def read(keelson, name):
    return (tomllib.loads if name == CODEX else json.loads)((keelson.user_home / name).read_text())


def snapshot(keelson):
    paths = [*keelson.user_home.rglob("*"), *keelson.project.rglob("*")]
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def states(keelson, **env):
    return {row["client"]: row for row in keelson.data("connect", "--list", **env)["clients"]}


def test_replace_leaves_no_token_and_disconnect_restores_every_byte(keelson):
    keelson.configure(vault={"backend": "file"})
    alpha = server("alpha", env={"API_TOKEN": TOKEN})
    servers = {"alpha": alpha, "dead": server("dead", "dies-at-start"), "edited": server("edited")}
    write(keelson, CLAUDE, {"mcpServers": servers})
    write(keelson, COPILOT, {"mcpServers": {"alpha": alpha}})
    link = write(keelson, CODEX, {"mcp_servers": {"alpha": alpha}})
    link.symlink_to(link.rename(keelson.user_home / "dotfile"))
    link.chmod(0o640)
    keelson.cli("import", "--yes")
    servers["edited"]["env"] = {"NEW": "${NEW}"}
    write(keelson, CLAUDE, {"mcpServers": servers})
    before, secrets = snapshot(keelson), keelson.data("secret", "list")

    claude, codex, copilot = keelson.data("connect", "all", "--replace")["clients"]

    assert [[row["name"] for row in each["replaced"]] for each in (claude, codex, copilot)] == [["alpha"]] * 3
    reasons = {row["name"]: row["reason"] for row in claude["kept"]}
    assert "does not work here" in reasons["dead"] and "changed since" in reasons["edited"]
    assert read(keelson, CLAUDE)["mcpServers"]["edited"] == servers["edited"]
    assert link.is_symlink() and link.stat().st_mode & 0o777 == 0o640
    keelson.stop()  # It may still be replacing a file of the startup cache.
    files = [path for path in keelson.root.rglob("*") if path.is_file()]
    assert [path.name for path in files if TOKEN.encode() in path.read_bytes()] == ["secrets.json"]

    connected = snapshot(keelson)
    assert [each["files"] for each in keelson.data("connect", "all", "--replace")["clients"]] == [[]] * 3
    assert snapshot(keelson) == connected
    assert {row["state"] for row in states(keelson).values()} == {"connected"}

    assert len(keelson.data("disconnect")["restored"]) == 3
    assert snapshot(keelson) == before and keelson.data("secret", "list") == secrets
    assert len(recorded(keelson, "mcp__host__connect")) == 2
    assert len(recorded(keelson, "mcp__host__disconnect")) == 1


def test_disconnect_skips_an_entry_only_if_its_secret_is_really_gone(keelson):
    keelson.configure(vault={"backend": "file"})
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("alpha", env={"API_TOKEN": TOKEN})}})
    keelson.data("import", "--yes")
    keelson.data("connect", "claude", "--replace")
    config = keelson.home / "config.toml"
    text = config.read_text()

    config.write_text(text.replace('"file"', '"keyring"'))
    assert "error" in json.loads(keelson.cli("disconnect").stdout)

    config.write_text(text)
    for name in keelson.data("secret", "list")["names"]:
        keelson.data("secret", "remove", name)
    assert "is not restored, since the secret" in keelson.data("disconnect")["notes"][0]


@pytest.mark.slow
def test_what_was_created_is_removed_and_needs_no_keyring(keelson):
    before = snapshot(keelson)
    for client in AGENTS:
        keelson.data("connect", client)
    keelson.data("connect", "all", "--local")
    entry = read(keelson, CLAUDE)["projects"][str(keelson.project)]["mcpServers"]["keelson"]
    assert (entry["command"], entry["env"]) == (keelson.program, {"KEELSON_HOME": str(keelson.home)})
    assert len(list(keelson.root.rglob("skills/keelson/SKILL.md"))) == 6
    for client in AGENTS:
        assert keelson.data("disconnect", client)["clients"] == [client]
    assert snapshot(keelson) == before


def test_disconnect_undoes_only_its_own_part_of_a_changed_file(keelson):
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("alpha")}})
    write(keelson, SETTINGS, {"permissions": {"deny": ["mcp__alpha__echo"]}})
    keelson.data("import", "--yes")
    assert "Took out the server 'alpha'" in keelson.run("connect", "claude", "--replace").stdout
    state, rules = read(keelson, CLAUDE), read(keelson, SETTINGS)
    state["mcpServers"]["later"] = {"command": "x"}
    rules["permissions"]["deny"].append("Bash")
    write(keelson, CLAUDE, {"numStartups": 2} | state)
    write(keelson, SETTINGS, rules)

    assert "Put the server 'alpha' back" in keelson.run("disconnect", "claude").stdout

    servers = {"alpha": server("alpha"), "later": {"command": "x"}}
    assert read(keelson, CLAUDE) == {"numStartups": 2, "mcpServers": servers}
    assert read(keelson, SETTINGS) == {"permissions": {"deny": ["mcp__alpha__echo", "Bash"]}}


def test_a_bad_file_or_a_taken_name_changes_nothing_anywhere(keelson):
    write(keelson, CLAUDE, {})
    file = write(keelson, COPILOT, {})
    for text, code in [
        ('{"mcpServers": {', "bad_client_config"),
        ("[]", "bad_client_config"),
        ('{"mcpServers": 3}', "bad_client_config"),
        ('{"mcpServers": {"keelson": {"url": "http://127.0.0.1:1"}}}', "name_taken"),
    ]:
        file.write_text(text)
        before, refusal = snapshot(keelson), json.loads(keelson.cli("connect", "all").stdout)
        assert refusal["code"] == code and str(file) in refusal["error"]
        assert snapshot(keelson) == before


@pytest.mark.slow
def test_a_committed_file_keeps_its_entries_unless_the_project_is_named(keelson):
    (keelson.project / ".mcp.json").write_text(json.dumps({"mcpServers": {"alpha": server("alpha")}}))
    for words in (["init", "-q"], ["add", ".mcp.json"]):
        subprocess.run(["git", *words], cwd=keelson.project, env=keelson.env, check=True)
    keelson.data("import", "--yes")
    (kept,) = keelson.data("connect", "claude", "--replace")["clients"][0]["kept"]
    assert "committed" in kept["reason"]
    keelson.data("connect", "claude", "--replace", "--local")
    assert json.loads((keelson.project / ".mcp.json").read_text()) == {"mcpServers": {}}


@pytest.mark.slow
def test_a_later_variable_or_deny_is_noticed_and_connecting_again_fixes_it(keelson):
    keelson.data("connect", "codex")
    keelson.data("connect", "claude")
    keelson.configure({"alpha": faulty("alpha", env={"K": "${env:LATER:-x}"})})
    write(keelson, SETTINGS, {"permissions": {"deny": ["mcp__alpha"]}})
    found = states(keelson)
    assert "LATER" in found["codex"]["problem"] and "keelson-mcp connect codex" in found["codex"]["fix"]
    assert "deny" in found["claude"]["problem"]

    keelson.data("connect", "all")

    assert states(keelson)["codex"]["state"] == states(keelson)["claude"]["state"] == "connected"
    assert {"LATER", "DBUS_SESSION_BUS_ADDRESS"} < {
        *read(keelson, CODEX)["mcp_servers"]["keelson"]["env_vars"]
    }
    assert startup_cache_file.load(str(keelson.home), str(keelson.project), Selection(agent="codex"))


def test_a_command_is_found_from_an_agent_with_a_bare_path(keelson):
    keelson.configure({"alpha": faulty("alpha") | {"command": "python"}})
    keelson.data("connect", "codex")
    entry = read(keelson, CODEX)["mcp_servers"]["keelson"]
    wire = keelson.connect(**{"PATH": "/nonexistent"} | entry["env"])
    assert ECHO in [tool["name"] for tool in wire.tools()]


def test_no_token_lands_in_a_project(keelson):
    for client in AGENTS:
        keelson.data("connect", client, "--http", "--local")
    token = keelson.data("token")["token"]
    assert not any(token.encode() in data for _, data in snapshot(keelson).values() if data)
    assert "?project=project" in (keelson.project / CODEX).read_text()
    assert "export KEELSON_MCP_TOKEN" in states(keelson)["copilot"]["fix"]
    assert states(keelson, KEELSON_MCP_TOKEN=token)["copilot"]["state"] == "connected"


def first_turn(keelson, agent):
    """Run the agent on what its own config allows. Returns the host's tools that it was offered."""
    with ScriptedModel(use_once(ECHO, text="ahoy")) as model:
        session = run_agent(agent, keelson, model)
    assert session.successes == 1 and "ahoy" in model.results[0], session.output
    assert "mcp__host__status" in json.dumps(model.turns[0].tools)
    # Codex gives a model that it does not know no skill's description.
    skill = "keelson/SKILL.md" if agent == "codex" else "Use when a task needs"
    assert skill in json.dumps(model.turns[0].body)
    return [name.partition("keelson")[2].lstrip("_.-") for name in model.turns[0].tools]


@pytest.mark.parametrize(
    "http", [[], pytest.param(["--http"], marks=pytest.mark.slow)], ids=["stdio", "http"]
)
@pytest.mark.parametrize("agent", AGENTS)
def test_a_real_agent_calls_a_tool_on_its_first_turn_under_its_old_rules(keelson, monkeypatch, agent, http):
    launch = AGENTS[agent].launch

    def without_blanket_approval(home, url):
        args, env = launch(home, url)
        return [arg for arg in args if not arg.startswith("--allow")], env

    monkeypatch.setattr(AGENTS[agent], "launch", without_blanket_approval)
    name = {"claude": CLAUDE, "codex": CODEX, "copilot": COPILOT}[agent]
    top = "mcp_servers" if agent == "codex" else "mcpServers"
    servers = {"alpha": server("alpha"), "beta": server("beta")}
    if agent == "codex":
        servers["alpha"]["default_tools_approval_mode"] = "approve"
    write(keelson, name, {top: servers})
    keelson.data("import", "--yes")
    if agent == "claude":
        trusted = {str(keelson.project): {"hasTrustDialogAccepted": True}}
        write(keelson, name, {top: servers, "projects": trusted})
        write(keelson, SETTINGS, {"permissions": {"allow": ["mcp__alpha"], "deny": ["mcp__beta__echo"]}})
    else:
        servers["beta"]["disabled_tools" if agent == "codex" else "excludeTools"] = ["echo"]
        write(keelson, name, {top: servers})
        approvals = {"tool_approvals": [{"kind": "mcp", "serverName": "alpha", "toolName": None}]}
        write(keelson, ".copilot/permissions-config.json", {"locations": {str(keelson.project): approvals}})
    before = read(keelson, name)

    keelson.data("connect", agent, "--replace", *http)
    if not http:
        keelson.data("stop")

    offered = first_turn(keelson, agent)
    assert "mcp__beta__echo" not in offered and any(tool.startswith("mcp__beta__") for tool in offered)
    assert [call["status"] for call in recorded(keelson, ECHO)] == ["ok"]
    env = keelson.env | AGENTS[agent].launch(keelson.user_home, "http://127.0.0.1:1")[1]
    command = [npm_program(agent), "mcp", "list"]
    listed = subprocess.run(command, env=env, cwd=keelson.project, capture_output=True, text=True, timeout=60)
    (line,) = [line for line in listed.stdout.splitlines() if line.strip().startswith("keelson")]
    assert {"claude": "Connected", "codex": "enabled", "copilot": "keelson"}[agent] in line

    keelson.data("disconnect", agent)
    assert read(keelson, name)[top] == before[top]


@pytest.mark.parametrize("agent", [pytest.param("claude", marks=pytest.mark.slow), "codex"])
def test_a_real_agent_waits_for_a_slow_server_in_a_project_that_is_new(keelson, agent):
    keelson.configure({"alpha": faulty("alpha", "slow-start=2", env={"K": "${env:NEEDED}"})})
    keelson.data("connect", agent)
    keelson.data("stop")
    keelson.project = keelson.root / "new"
    keelson.project.mkdir()
    with ScriptedModel(lambda turn: "Done.") as model:
        session = run_agent(agent, keelson, model, NEEDED="1")
    assert any(name.endswith(ECHO) for name in model.turns[0].tools), session.output


def test_a_server_that_is_off_in_one_project_stays_in_a_client_that_names_none(keelson):
    off = {str(keelson.user_home): {"disabledMcpServers": ["alpha"]}}
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("alpha")}, "projects": off})
    keelson.data("import", "--yes")
    [claude] = keelson.data("connect", "claude", "--http", "--replace")["clients"]
    assert "needs a project" in claude["kept"][0]["reason"]


@pytest.mark.slow
def test_a_server_that_a_codex_project_turns_off_keeps_its_tools_elsewhere(keelson):
    write(keelson, CODEX, {"mcp_servers": {"alpha": server("alpha")}})
    (keelson.project / ".codex").mkdir()
    (keelson.project / CODEX).write_text("[mcp_servers.alpha]\nenabled = false\n")
    keelson.data("import", "--yes")
    keelson.data("connect", "codex")
    assert "disabled_tools" not in read(keelson, CODEX)["mcp_servers"]["keelson"]
    assert states(keelson)["codex"]["state"] == "connected"
    assert ECHO not in [tool["name"] for tool in keelson.data("tools")]


@pytest.mark.slow
def test_add_and_import_say_what_a_connected_codex_will_not_pass_on(keelson):
    def add(id, variable):
        command = [sys.executable, *server(id)["args"]]
        return keelson.cli("add", id, "--env", f"A=${{env:{variable}}}", "--", *command, **{variable: "1"})

    assert "Codex" not in add("alpha", "EARLY").stderr
    keelson.cli("connect", "codex", EARLY="1")
    assert "Codex" not in add("beta", "EARLY").stderr
    told = "Codex does not pass on LATE, which servers need. Run `keelson-mcp connect codex`."
    assert told in add("gamma", "LATE").stderr
    keelson.cli("connect", "codex", EARLY="1", LATE="1")
    write(keelson, CLAUDE, {"mcpServers": {"delta": server("delta", env={"A": "${LAST}"})}})
    assert told.replace("LATE", "LAST") in keelson.cli("import", "--yes", LAST="1").stderr


def test_a_duplicate_from_another_client_gets_restrictions_but_not_permissions(keelson):
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("one")}})
    write(keelson, CODEX, {"mcp_servers": {"alpha": server("two", default_tools_approval_mode="prompt")}})
    write(keelson, COPILOT, {"mcpServers": {"alpha": server("three", excludeTools=["echo"])}})
    write(keelson, SETTINGS, {"permissions": {"deny": [ECHO], "allow": ["mcp__alpha"]}})
    keelson.data("import", "--yes")

    keelson.data("connect", "all", "--replace")

    echoes = {ECHO, "mcp__alpha-codex__echo", "mcp__alpha-copilot__echo"}
    rules = read(keelson, SETTINGS)["permissions"]
    assert {*rules["deny"]} == {ECHO, *(f"mcp__keelson__{name}" for name in echoes)}
    assert rules["allow"] == ["mcp__alpha", "mcp__keelson__mcp__alpha__*"]
    assert read(keelson, CODEX)["mcp_servers"]["keelson"]["tools"][ECHO] == {"approval_mode": "prompt"}
    assert {*read(keelson, COPILOT)["mcpServers"]["keelson"]["excludeTools"]} >= {
        ECHO,
        "mcp__alpha-codex__echo",
    }

    write(keelson, SETTINGS, {"deniedMcpServers": [{"serverName": "alpha"}]})
    assert states(keelson)["claude"]["state"] == "broken"
    keelson.data("connect", "claude")
    assert "mcp__keelson__mcp__alpha-codex__*" in read(keelson, SETTINGS)["permissions"]["deny"]


def test_a_projects_filter_leaves_another_projects_server_of_that_name_alone(keelson):
    (other := keelson.root / "other").mkdir()
    for folder, entry in ((keelson.project, server("one", disabled_tools=["echo"])), (other, server("two"))):
        (folder / ".codex").mkdir()
        (folder / CODEX).write_text(tomlkit.dumps({"mcp_servers": {"alpha": entry}}))
        keelson.data("import", "--yes", cwd=folder)
    keelson.data("connect", "codex")
    assert "alpha-other" in keelson.config.read_text()
    assert "alpha-other" not in (keelson.user_home / CODEX).read_text()


def test_disconnect_needs_no_valid_config(keelson):
    keelson.configure(vault={"backend": "file"})
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("alpha", env={"API_TOKEN": TOKEN})}})
    before = snapshot(keelson)
    keelson.data("import", "--yes")
    keelson.data("connect", "claude", "--replace")
    keelson.stop()
    keelson.write_config("[broken")

    assert [row["name"] for row in keelson.data("disconnect")["restored"]] == ["alpha"]

    assert snapshot(keelson) == before
    keelson.configure(vault={"backend": "file"})
    assert keelson.data("secret", "list")["names"] == ["alpha.API_TOKEN"]
    keelson.data("ledger", "verify")
    assert len(recorded(keelson, "clients.disconnect")) == 1


def test_a_restored_home_reports_what_only_the_newer_home_can_undo(keelson):
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("alpha")}})
    before = snapshot(keelson)
    keelson.data("import", "--yes")
    keelson.data("backup", archive := keelson.root / "early.tar.gz")
    keelson.data("connect", "claude", "--replace")
    keelson.stop()
    later = keelson.home.rename(keelson.root / "later")
    keelson.data("backup", "--restore", archive)

    done = keelson.run("disconnect")

    assert done.returncode == 1 and "nothing to undo" not in done.stdout
    assert f"claude still has the host, as mcpServers.keelson in {keelson.user_home / CLAUDE}" in done.stdout
    assert "The server 'alpha' is not in" in done.stdout and "KEELSON_HOME=" in done.stdout
    keelson.data("disconnect", KEELSON_HOME=str(later))
    assert snapshot(keelson) == before
    assert "nothing to undo" in keelson.run("disconnect").stdout


def test_an_older_skill_is_updated_unless_the_user_edited_it(keelson):
    keelson.data("connect", "codex")
    skill, journal = keelson.user_home / ".codex/skills/keelson/SKILL.md", keelson.home / "connections.json"
    current, older = skill.read_text(), "The skill of an earlier version.\n"
    journal.write_text(journal.read_text().replace(fingerprint(current), fingerprint(older)))
    for found, wanted in (("Mine.\n", "Mine.\n"), (older, current)):
        skill.write_text(found)
        keelson.data("connect", "codex")
        assert skill.read_text() == wanted
    keelson.data("disconnect")
    assert not skill.exists()
