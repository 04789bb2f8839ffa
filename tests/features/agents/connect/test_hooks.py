"""`connect --replace` with hooks and tool lists in each place where a client reads them."""

import json
import subprocess

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect import replacement
from keelson_mcp.features.agents.connect.hook_matching import depends_on_name, translated
from keelson_mcp.features.agents.formats import front_matter
from tests.features.agents.connect.test_connect import (
    CLAUDE,
    COPILOT,
    SETTINGS,
    read,
    server,
    snapshot,
    states,
    write,
)

NEW = "mcp__keelson__mcp__"


def hooks(*pairs):
    groups = [{"matcher": matcher, "hooks": [{"type": "command", "command": run}]} for matcher, run in pairs]
    return {"hooks": {"PreToolUse": groups}}


def save(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def matchers(file):
    return [group["matcher"] for group in json.loads(file.read_text())["hooks"]["PreToolUse"]]


def test_claude_hooks_are_carried_over_or_the_entry_stays_and_disconnect_undoes_it(keelson):
    home, project = keelson.user_home, keelson.project
    names = ("own", "shared", "script", "plugin", "team")
    write(keelson, CLAUDE, {"mcpServers": {name: server(name) for name in names}})
    save(home / "guard.py", "import rules\nrules.check(event['tool_name'])")
    save(home / "rules.py", "BLOCKED = ['mcp__script__echo']")
    save(home / "calls", "mcp__own__echo")
    for_all = 'tee >> ~/calls; python3 "$HOME/guard.py"'
    write(keelson, SETTINGS, hooks(("Bash|^mcp__own__", "exit 2"), ("*", for_all)))
    write(keelson, "plugin/hooks/hooks.json", hooks(("mcp__plugin__echo", "exit 2")))
    installed = {"p@market": [{"installPath": str(home / "plugin")}]}
    write(keelson, ".claude/plugins/installed_plugins.json", {"plugins": installed})
    agent = save(home / ".claude/agents/a.md", "---\nname: a: b\ntools:\n  - mcp__own__echo\n---\nHi.\n")
    shared = save(project / SETTINGS, json.dumps(hooks(("mcp__shared__echo", "exit 2"))))
    save(project / ".claude/agents/b.md", "---\ndisallowedTools: mcp__team__echo\n---\n")
    for command in (["init", "-q"], ["add", ".claude"]):
        subprocess.run(["git", *command], cwd=project, env=keelson.env, check=True)
    keelson.data("import", "--yes")
    before = snapshot(keelson)

    (report,) = keelson.data("connect", "claude", "--replace")["clients"]

    reasons = {row["name"]: row["reason"] for row in report["kept"]}
    assert reasons.keys() == {"script", "plugin", "team"}
    assert "tests tool names itself" in reasons["script"] and "belongs to a plugin" in reasons["plugin"]
    assert "it is committed" in reasons["team"]
    denied = {f"{NEW}script__*", f"{NEW}plugin__echo", f"{NEW}team__echo"}
    assert {*read(keelson, SETTINGS)["permissions"]["deny"]} == denied
    assert matchers(home / SETTINGS)[2:] == [f"^{NEW}own__.*"]
    assert matchers(shared) == ["mcp__shared__echo"]
    assert matchers(shared.with_name("settings.local.json")) == [f"{NEW}shared__echo"]
    assert front_matter.items(agent.read_text(), "tools") == ["mcp__own__echo", f"{NEW}own__echo"]
    assert read(keelson, CLAUDE)["mcpServers"]["keelson"]["timeout"] > 3_600_000
    assert keelson.data("connect", "claude", "--replace")["clients"][0]["files"] == []
    assert states(keelson)["claude"]["state"] == "connected"

    later = write(keelson, ".claude/settings.local.json", hooks(("mcp__own__echo", "exit 2")))
    assert "A hook" in states(keelson)["claude"]["problem"]
    later.unlink()
    agent.write_text(agent.read_text() + "More.\n")
    keelson.data("disconnect")
    agent.write_text(agent.read_text().removesuffix("More.\n"))
    assert snapshot(keelson) == before


def test_a_copilot_agent_keeps_its_tools(keelson):
    write(keelson, COPILOT, {"mcpServers": {"alpha": server("alpha")}})
    agent = save(keelson.user_home / ".copilot/agents/a.md", "---\ntools: ['view', 'alpha/echo']\n---\n")
    keelson.data("import", "--yes")
    assert keelson.data("connect", "copilot", "--replace")["clients"][0]["kept"] == []
    assert front_matter.items(agent.read_text(), "tools")[2:] == ["keelson/mcp__alpha__echo"]


@pytest.mark.parametrize(
    ("matcher", "expected"),
    [
        ("Bash|mcp__a__push", f"{NEW}a__push"),
        ("^mcp__a__(push|tag)$", f"^{NEW}a__(push|tag)$"),
        ("^(Bash|mcp__a__push)$", f"^{NEW}a__push$"),
        ("^mcp__a__", f"^{NEW}a__push$"),
    ],
)
def test_a_copied_matcher_selects_only_what_the_original_lost(matcher, expected):
    prefixes = "mcp__a__", f"{NEW}a__"
    assert translated("claude", matcher, prefixes, [f"{NEW}a__push"], [f"{NEW}a__pull"]) == expected


@pytest.mark.parametrize(
    ("source", "depends"),
    [
        ('[ "$name" = mcp__git__push ]', True),
        ("_, server, tool = event['tool_name'].split('__')", True),
        ("jq .tool_name | grep -E '^mcp__(git|jira)__'", True),
        ("jq .tool_name >> calls.log; git status", False),
        ("tool_name == 'mcp__github__push'", False),
        (f"tool_name in ('mcp__git__push', '{NEW}git__push')", False),
    ],
)
def test_a_script_that_tests_names_is_recognised(source, depends):
    assert depends_on_name("claude", source, "git", "git") is depends


def test_guards_that_were_written_for_the_host_follow_a_renamed_tool(keelson):
    renamed = {"overrides": {"echo": {"name": "repeat"}}}
    keelson.configure({id: server(id) | renamed for id in "ab"})
    write(keelson, SETTINGS, hooks((f"{NEW}a__echo", "exit 2"), (f"{NEW}b__.*", f"! grep {NEW}b__echo")))
    agent = save(keelson.user_home / ".claude/agents/a.md", f"---\ndisallowedTools: {NEW}a__echo\n---\n")
    keelson.data("connect", "claude")
    assert matchers(keelson.user_home / SETTINGS)[2:] == [f"{NEW}a__repeat"]
    assert read(keelson, SETTINGS)["permissions"]["deny"] == [f"{NEW}b__repeat"]
    assert f"{NEW}a__repeat" in agent.read_text() and states(keelson)["claude"]["state"] == "connected"


def test_a_git_that_hangs_is_a_refusal(tmp_path, monkeypatch):
    save(tmp_path / "git", "#!/bin/sh\nexec /bin/sleep 60\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(replacement, "GIT_SECONDS", 0.1)
    with pytest.raises(Refusal, match=r"whether .* is committed"):
        replacement.is_committed(tmp_path / ".mcp.json", tmp_path)
