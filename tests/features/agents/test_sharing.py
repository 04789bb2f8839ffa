"""After an import each agent has its own servers, and a deny follows a server that is shared."""

import json

from tests.features.agents.connect.test_connect import CLAUDE, CODEX, SETTINGS, read, server, states, write


def registered(keelson, file):
    """A client that runs what `connect` wrote in this file."""
    entry = read(keelson, file)["mcp_servers" if file == CODEX else "mcpServers"]["keelson"]
    return keelson.connect(*entry["args"][1:])


def echoes(wire):
    return {name.split("__")[1] for name in wire.names() if name.endswith("__echo")}


def test_agents_keep_their_servers_until_shared_and_denies_follow(keelson):
    write(keelson, CLAUDE, {"mcpServers": {"alpha": server("alpha"), "both": server("both")}})
    write(keelson, CODEX, {"mcp_servers": {"beta": server("beta"), "both": server("both")}})
    write(keelson, SETTINGS, {"permissions": {"deny": ["mcp__both__echo"]}})
    plan = keelson.run("import", "--yes").stdout
    assert "claude does not get beta. codex does not get alpha." in plan and "--share" in plan
    write(keelson, SETTINGS, {"permissions": {"deny": ["mcp__both__echo", "mcp__alpha__ech*"]}})
    keelson.data("connect", "all", "--replace")
    keelson.data("add", "later", "--", server("later")["command"], *server("later")["args"])

    claude, codex = registered(keelson, CLAUDE), registered(keelson, CODEX)
    assert echoes(claude) == {"alpha", "both", "later"}  # Claude Code applies its own rules.
    assert echoes(codex) == {"beta", "both", "later"}
    assert "alpha" not in codex.call("mcp__host__status")
    assert echoes(keelson.connect()) == {"beta", "later"}

    keelson.data("import", "--share", "--yes")
    assert "beta" in echoes(claude) and any(name.startswith("mcp__alpha__") for name in codex.names())
    assert "Unknown tool" in json.dumps(codex.reply(codex.start("mcp__alpha__echo", text="hi")))


def test_connect_keeps_a_profile_and_the_entries_outside_it(keelson):
    keelson.configure(profiles={"small": {"servers": ["alpha"]}})
    write(keelson, CODEX, {"mcp_servers": {"alpha": server("alpha"), "beta": server("beta")}})
    keelson.data("import", "--yes")
    assert "unknown_profile" in keelson.cli("connect", "codex", "--profile", "smal").stdout

    [report] = keelson.data("connect", "codex", "--profile", "small", "--replace")["clients"]
    assert [(row["id"], row["reason"]) for row in report["kept"]] == [
        ("beta", "It is outside the profile 'small'.")
    ]
    keelson.data("connect", "codex")
    assert (
        echoes(registered(keelson, CODEX)) == {"alpha"} and states(keelson)["codex"]["state"] == "connected"
    )
    keelson.data("connect", "codex", "--no-profile")
    assert echoes(registered(keelson, CODEX)) == {"alpha", "beta"}


def test_denies_that_are_added_after_the_import_follow_too(keelson):
    own = {id: server(id) for id in ("off", "only", "hosted")}
    write(keelson, CODEX, {"mcp_servers": own})
    write(keelson, CLAUDE, {"mcpServers": {id: server(id) for id in ("alpha", "hooked")}})
    keelson.data("import", "--yes")
    own["off"]["disabled_tools"], own["only"]["enabled_tools"] = ["echo"], ["slow"]
    write(keelson, CODEX, {"mcp_servers": own})
    guard = {"matcher": "*", "hooks": [{"type": "command", "command": "! grep mcp__hooked__echo"}]}
    write(keelson, SETTINGS, {"hooks": {"PreToolUse": [guard]}})
    keelson.data("connect", "all", "--replace")

    codex, claude = read(keelson, CODEX), read(keelson, SETTINGS)
    codex["mcp_servers"]["keelson"]["disabled_tools"].append("mcp__hosted__echo")
    claude["permissions"]["deny"].append("mcp__keelson__mcp__alpha__echo")
    write(keelson, CODEX, codex)
    write(keelson, SETTINGS, claude)
    keelson.data("import", "--share", "--yes")
    gainer = keelson.connect("--agent", "copilot")
    assert echoes(gainer) == {"hooked"} and "mcp__only__slow" in gainer.names()


def test_a_profile_that_leaves_out_a_replaced_server_says_so(keelson):
    keelson.configure(profiles={"small": {"servers": ["alpha"]}})
    write(keelson, CODEX, {"mcp_servers": {"alpha": server("alpha"), "beta": server("beta")}})
    keelson.data("import", "--yes")
    keelson.data("connect", "codex", "--replace")
    said = keelson.run("connect", "codex", "--profile", "small").stdout
    assert "has beta nowhere" in said and "has alpha nowhere" not in said
