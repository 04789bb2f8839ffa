"""Scripts, and the client's own rules for inner calls, through a real host and server."""

import contextlib
import json
import re
import sqlite3

import pytest

from tests.support.keelson import faulty

RUN = "mcp__host__run_script"
CALL_TOOL = "mcp__host__call_tool"
ECHO = "mcp__lab__echo"
ONE_CALL = f"await call('{ECHO}', {{'text': 'hi'}})"


@pytest.fixture
def lab(keelson):
    return keelson.configure({"lab": faulty("lab")}, expose={"scripts": True, "catalog": "search"})


def claude_settings(keelson, **settings):
    keelson.user_file(".claude/settings.json", json.dumps(settings))


def guard(matcher, command):
    return {"PreToolUse": [{"matcher": matcher, "hooks": [{"type": "command", "command": command}]}]}


def refusals(wire):
    return wire.refused(RUN, code=ONE_CALL), wire.refused(CALL_TOOL, name=ECHO, arguments={"text": "hi"})


def test_scripts_are_off_by_default(keelson):
    wire = keelson.connect()
    assert RUN not in wire.names()
    assert "Unknown tool" in wire.refused(RUN, code="1")


def test_only_the_last_value_returns_and_the_calls_share_its_trace(lab):
    wire = lab.connect()
    assert RUN in wire.names()
    calls = f"[call('{ECHO}', {{'text': text}}) for text in 'ab']"
    values = wire.data(RUN, code=f"import asyncio\nprint('noise')\nawait asyncio.gather(*{calls})")
    rows = [row for row in lab.data("ledger", "list")["calls"] if row["name"] in (RUN, ECHO)]
    assert len(rows) == 3 and len({(row["trace"], row["actor"]) for row in rows}) == 1
    assert values == [wire.call(ECHO, text=text) for text in "ab"]
    assert wire.call(RUN, code="type(await call('mcp__host__status')).__name__") == "dict"
    assert wire.call(RUN, code="try:\n await call('nope')\nexcept RuntimeError:\n r = 'no'\nr") == "no"


def test_a_script_that_breaks_a_limit_is_told_which(lab):
    wire = lab.connect()
    (lab.project / "notes.txt").write_text("private")
    for code, cause in {
        "1 +": "SyntaxError",
        f"open('{lab.project}/notes.txt').read()": "PermissionError",
        "import socket": "ModuleNotFoundError",
        "'a' * 10**9": "MemoryError",
        "b'bytes'": "is not JSON",
        f"await call('{RUN}', {{'code': '1'}})": "cannot run another script",
        "await call('mcp__host__doctor')": "unknown_tool",
        f"while True:\n try:\n  {ONE_CALL}\n except Exception:\n  pass": "limit of 200 calls",
    }.items():
        assert cause in wire.refused(RUN, code=code)


def test_profiles_and_policies_bind_inner_calls(keelson):
    tables = {"profiles": {"bare": {"servers": []}}, "policy": {"deny": [ECHO]}}
    keelson.configure({"lab": faulty("lab")}, expose={"scripts": True}, **tables)
    assert "unknown_tool" in keelson.connect("--profile", "bare").refused(RUN, code=ONE_CALL)
    assert "denied" in keelson.connect().refused(RUN, code=ONE_CALL)


def test_a_deny_that_connect_carried_binds_that_agent(lab):
    claude_settings(lab, permissions={"deny": ["mcp__lab__echo"]})
    lab.data("connect", "claude")
    for wire in (lab.connect("--agent", "claude"), lab.connect()):
        assert all("is denied to claude" in text for text in refusals(wire))
    assert "hi" in lab.connect("--agent", "codex").call(RUN, code=ONE_CALL)


def test_codex_is_bound_though_it_does_not_pass_on_its_folder(lab):
    entry = '[mcp_servers.lab]\ncommand = "lab"\ndisabled_tools = ["echo"]\n'
    lab.data("connect", "codex", CODEX_HOME=str(lab.user_file("elsewhere/config.toml", entry).parent))
    assert all("is denied to codex" in text for text in refusals(lab.connect("--agent", "codex")))


def test_an_ask_rule_asks_the_clients_user(lab):
    claude_settings(lab, permissions={"ask": ["mcp__keelson__mcp__lab__*"]})
    wire = lab.connect("--agent", "claude")
    wire.answer = lambda request: {"action": "accept", "content": {"decision": "reject"}}
    assert all("rejected" in text for text in refusals(wire))
    wire.answer = lambda request: {"action": "accept", "content": {"decision": "approve"}}
    assert "hi" in wire.call(RUN, code=ONE_CALL)


def test_a_guarded_tool_must_be_called_directly(lab):
    wire = lab.connect("--agent", "claude")
    for hooks in (guard(f"mcp__keelson__{ECHO}", "exit 2"), guard("*", "jq .tool_input | check")):
        claude_settings(lab, hooks=hooks)
        assert all("Call it directly" in text for text in refusals(wire))
    assert "hi" in wire.call(ECHO, text="hi")
    claude_settings(lab, hooks=guard("*", "date >> log"))
    assert "hi" in wire.call(RUN, code=ONE_CALL)
    lab.user_file(".claude/agents/reader.md", f"---\ndisallowedTools: mcp__keelson__{ECHO}\n---\n")
    assert all("disallowedTools" in text for text in refusals(wire))


@pytest.mark.parametrize("faults", [(), ("stateless",)])
def test_a_servers_question_reaches_the_client(keelson, faults):
    wire = keelson.configure({"lab": faulty("lab", *faults)}, expose={"scripts": True}).connect()
    wire.answer = lambda request: {"action": "accept", "content": {"colour": "teal"}}
    assert "teal" in wire.call(RUN, code="await call('mcp__lab__ask')")


def test_a_single_servers_endpoint_cannot_reach_the_others(lab):
    wire = lab.connect("--only", "host")
    assert "Unknown tool" in wire.refused("run_script", code=ONE_CALL)
    assert "Unknown tool" in wire.refused("call_tool", name=ECHO)


def test_another_agent_cannot_read_a_script_in_the_history(keelson):
    keelson.configure({"lab": faulty("lab", agents=["claude"])}, expose={"scripts": True})
    claude = keelson.connect("--agent", "claude")
    claude.call(RUN, code=ONE_CALL)
    assert [call["tool"] for call in claude.data("mcp__host__history")["calls"]] == [ECHO]
    assert keelson.connect("--agent", "codex").data("mcp__host__history")["calls"] == []


def previews(keelson, name="*"):
    with contextlib.closing(sqlite3.connect(keelson.home / "host.db")) as db:
        return str(db.execute("SELECT preview FROM ledger WHERE name GLOB ?", (name,)).fetchall())


def test_the_ledger_has_the_source_of_a_script_with_no_credential_but_not_its_value(lab):
    assert lab.connect().call(RUN, code=f"{ONE_CALL}\n('sum' + 'mary').upper()  # Shout.") == "SUMMARY"
    recorded = previews(lab, RUN)
    assert "mary" in recorded and "# Shout." in recorded and "SUMMARY" not in recorded


def log_in(value, key="'password'"):
    return f"await call('{ECHO}', {{'text': 'hi', {key}: {value}}})"


def test_the_ledger_never_has_a_password_that_a_script_holds(lab):
    scripts = [
        log_in("'hunter-a'"),
        f"word = 'hunter-b'  # Was hunter-c.\n{log_in('word')}",
        f"async def enter(user, word):\n {log_in('word')}\nawait enter('me', '''hunter-'d''')",
        f"for word in ['hunter-e']:\n {log_in('word')}",
        f"users = {{'me': 'hunter-f'}}\n{log_in('users.get(chr(109) + chr(101))')}",
        log_in("'' + f'hunter-{1}'"),
        f"pin = 48151623\n{log_in('pin')}",
        log_in("'hunter-g'", key="'drowssap'[::-1]"),
        f"word = 'hunter-h'\nif False:\n {log_in('word')}",
        f"word = 'hunter-i'; 1 / 0\n{log_in('word')}",
        f"word = 'hunter-j' +\n{log_in('word')}",
        "login(\n'me',\n'hunter-k',\n)",
        f"word = 'hunter-l'; 1 / 0; padding = '{'hunter ' * 1000}'",
    ]
    wire = lab.connect()
    for code in scripts:
        wire.result(RUN, code=code)
    assert re.findall(r".{0,60}(?:hunter|48151623).{0,20}", previews(lab)) == []
    kept = (ECHO, "'password", "async def enter(user, word)", "line 1", "ZeroDivisionError")
    assert [part for part in kept if part not in previews(lab, RUN)] == []


def test_an_approver_reads_the_literals_of_a_script_but_the_ledger_does_not_keep_them(keelson):
    rules = [{"decision": "ask", "tool": RUN, "elicit": True}]
    keelson.configure({"lab": faulty("lab")}, expose={"scripts": True}, policy={"rules": rules})
    wire, questions = keelson.connect(), []
    wire.answer = lambda request: questions.append(request) or {"action": "decline"}
    code = """
api_key = 'first-credential'  # It isn't shown.
form = {"password": "second-credential", "fields": [{"name": "Password", "value": '''third-'credential'''}]}
shown = 'token="'; word = "hunter-a"
"""
    assert "rejected" in wire.refused(RUN, code=code)
    assert "hunter-a" in str(questions) and "credential" not in str(questions)
    assert "word = " in previews(keelson, "approval.asked") and "hunter" not in previews(keelson)
