import json
import os
import pty
import signal
import subprocess

import pytest

from tests.support.keelson import faulty
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def one_server(keelson):
    keelson.configure({"a": faulty("a", share="user")})


def test_tools_filters_by_name_and_hides_operator_commands(keelson):
    assert [tool["name"] for tool in keelson.data("tools", "A__ec?o")] == ["mcp__a__echo"]
    assert keelson.data("tools", "add_server") == []
    assert keelson.run("tools", "echo").stdout == "TOOL          DESCRIPTION\nmcp__a__echo  [a/echo]\n"


def test_arguments_come_from_the_option_stdin_or_a_file(keelson):
    arguments = '{"text": "naïve"}'
    (keelson.project / "args.json").write_text(arguments + "\r\n", encoding="utf-8-sig")
    for option in (arguments, "-", "@args.json"):
        result = keelson.data("call", "mcp__a__echo", "--args", option, input=arguments)
        assert result["content"] == [{"type": "text", "text": "naïve"}]


def test_values_reach_the_tool_exactly_and_its_text_stays_text(keelson):
    number = "0.12345678901234567890123"
    assert number in keelson.run("call", "mcp__a__mirror", "--args", f'{{"n": {number}}}').stdout
    shown = keelson.run("call", "mcp__a__echo", "--args", json.dumps({"text": "[b]\x1b[2J"})).stdout
    assert shown == "[b]\\x1b[2J\n"
    assert keelson.run("call", "mcp__a__rich").stdout.startswith("body\n[image image/png;")


@pytest.mark.parametrize("option", ["{'text': 1}", "[]", "@missing.json", "-", "[" * 100_000], ids=len)
def test_unusable_arguments_exit_2(keelson, option):
    done = keelson.run("call", "mcp__a__echo", "--args", option)
    assert done.returncode == 2 and "--args" in done.stderr


def test_each_kind_of_failure_has_its_exit_code(keelson):
    for name, arguments, status, code, named in [
        ("mcp__a__read", '{"path": "missing"}', 1, "tool_failed", "FileNotFoundError"),
        ("mcp__host__search_tools", "{}", 2, "bad_arguments", "query"),
        ("mcp__a__ecoh", "{}", 4, "unknown_tool", "mcp__a__echo"),
    ]:
        done = keelson.cli("call", name, "--args", arguments)
        printed = json.loads(done.stdout)
        assert (done.returncode, printed["code"]) == (status, code)
        assert named in printed["error"]


def test_progress_goes_to_a_terminal_and_ctrl_c_cancels_the_call(keelson):
    agent = keelson.connect()
    command = [keelson.program, "--json", "call", "mcp__a__slow", "--args", '{"steps": 1000}']
    near, far = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": far}
    with (
        open(near) as terminal,
        subprocess.Popen(command, env=keelson.env, cwd=keelson.project, text=True, **pipes) as cli,
    ):
        os.close(far)
        assert terminal.readline() == "[1]\n"
        cli.send_signal(signal.SIGINT)
        stdout, _ = cli.communicate(timeout=30)
    assert (cli.returncode, json.loads(stdout)["code"]) == (130, "interrupted")
    eventually(lambda: agent.data("mcp__a__cancellations") == 1)


def test_a_rejected_config_is_reported_on_stderr(keelson):
    call = ("call", "mcp__a__echo", "--args", '{"text": "ahoy"}')
    assert keelson.run(*call).stderr == ""
    keelson.configure(policy={"rules": [{"decision": "deny", "tools": "mcp__a__echo"}]})
    called = keelson.cli(*call)
    assert json.loads(called.stdout)["code"] == "denied"
    for done in (called, listed := keelson.cli("tools")):
        [warning] = done.stderr.splitlines()
        assert "last good config" in warning and "Did you mean tool?" in warning
    assert json.loads(listed.stdout)["data"]


def test_redirected_output_says_once_that_a_call_waits_for_approval(keelson):
    keelson.configure({"a": faulty("a")}, policy={"rules": [{"tool": "mcp__a__slow", "decision": "ask"}]})
    command = [keelson.program, "call", "mcp__a__slow", "--args", '{"steps": 3}']
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=keelson.env, cwd=keelson.project, text=True, **pipes) as cli:
        _, *approve = cli.stderr.readline().split("`")[1].split()
        keelson.data(*approve)
        assert cli.stderr.read() == ""
    assert cli.returncode == 0
