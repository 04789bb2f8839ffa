"""The real coding agents, run headless against a scripted model, in a scratch home with dummy keys."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
from dataclasses import dataclass

import tomlkit

from tests.support.programs import npm_program

SERVER = "keelson"
PROMPT = "Call the tool."
DUMMY_KEY = "dummy-key"
TOKEN_VARIABLE = "MCP_TOKEN"
# Codex hides MCP tools behind a JavaScript runner for the models that it knows, so this is none of them.
MODEL = "mock-model"
LIMIT_S = 100


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


class Claude:
    name = "claude"

    def register(self, home, entry):
        # Print mode waits 30 s for a server given by --mcp-config, and 2 s for one in the user's scope.
        _write(home / "mcp.json", json.dumps({"mcpServers": {SERVER: entry}}))
        return [f"--mcp-config={home / 'mcp.json'}", "--strict-mcp-config"]

    def launch(self, home, url):
        args = ["-p", PROMPT, "--output-format=stream-json", "--verbose"]
        args += ["--permission-mode=default", f"--allowedTools=mcp__{SERVER}"]
        return args, {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_TMPDIR": str(home / "tmp"),
            "ENABLE_TOOL_SEARCH": "false",  # Otherwise the model is given only the names.
        }

    def is_success(self, event):
        parts = event["message"]["content"] if event.get("type") == "user" else []
        return any("tool_use_id" in part and not part.get("is_error") for part in parts)

    def attended(self, args):
        return [*(word for word in args if word != PROMPT), "--input-format=stream-json"]

    def forms(self, send, events, reply):
        """By the control protocol, which its SDKs use."""
        send({"type": "control_request", "request_id": "hello", "request": {"subtype": "initialize"}})
        send({"type": "user", "message": {"role": "user", "content": PROMPT}})
        for event in events:
            match event:
                case {"type": "control_request", "request": {"subtype": "elicitation"} as form}:
                    yield form["message"], form["requested_schema"]
                    response = {"subtype": "success", "request_id": event["request_id"], "response": reply}
                    send({"type": "control_response", "response": response})
                case {"type": "result"}:
                    return
        raise AssertionError("claude ended before its turn did")


class Codex:
    name = "codex"
    model = MODEL

    def register(self, home, entry):
        config = {"mcp_servers": {SERVER: {"default_tools_approval_mode": "approve", **entry}}}
        _write(home / ".codex" / "config.toml", tomlkit.dumps(config))
        return []

    def launch(self, home, url):
        settings = {
            "model": self.model,
            "model_provider": "mock",
            "model_providers.mock.name": "mock",
            "model_providers.mock.base_url": f"{url}/v1",
            "model_providers.mock.env_key": "MOCK_API_KEY",
            "analytics.enabled": False,
            "features.plugins": False,
        }
        overrides = [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]
        return ["exec", "--json", "--skip-git-repo-check", *overrides, PROMPT], {"MOCK_API_KEY": DUMMY_KEY}

    def is_success(self, event):
        item = event.get("item", {})
        return (item.get("type"), item.get("status")) == ("mcp_tool_call", "completed")

    def attended(self, args):
        return ["app-server", *(word for word in args if word.startswith("--config="))]

    def forms(self, send, events, reply):
        """By the app server, which its terminal and editors use."""
        send({"id": "hello", "method": "initialize", "params": {"clientInfo": {"name": "t", "version": "1"}}})
        for event in events:
            match event:
                case {"id": "hello", "result": _}:
                    send({"method": "initialized"})
                    send({"id": "thread", "method": "thread/start", "params": {}})
                case {"id": "thread", "result": {"thread": {"id": thread}}}:
                    params = {"threadId": thread, "input": [{"type": "text", "text": PROMPT}]}
                    send({"id": "turn", "method": "turn/start", "params": params})
                case {"method": "mcpServer/elicitation/request", "params": form}:
                    yield form["message"], form["requestedSchema"]
                    send({"id": event["id"], "result": reply})
                case {"method": "turn/completed"}:
                    return
                case {"error": error}:
                    raise AssertionError(error)
        raise AssertionError("codex ended before its turn did")


class Copilot:
    name = "copilot"

    def register(self, home, entry):
        config = {"mcpServers": {SERVER: {"type": "local", "tools": ["*"], **entry}}}
        _write(home / ".copilot" / "mcp-config.json", json.dumps(config))
        return []

    def launch(self, home, url):
        return ["-p", PROMPT, "--output-format=json", f"--allow-tool={SERVER}"], {
            "COPILOT_OFFLINE": "true",
            "COPILOT_PROVIDER_BASE_URL": f"{url}/v1",
            "COPILOT_PROVIDER_API_KEY": DUMMY_KEY,
            "COPILOT_MODEL": MODEL,
        }

    def is_success(self, event):
        return event.get("type") == "tool.execution_complete" and event["data"]["success"] is True


AGENTS = {agent.name: agent for agent in (Claude(), Codex(), Copilot())}


@dataclass(frozen=True)
class Session:
    output: str
    successes: int
    """How many calls the agent says went well. OpenAI's formats do not tell the model."""


def stdio_entry(keelson, **settings):
    """How a user registers the product in an agent."""
    env = {"KEELSON_HOME": str(keelson.home)}
    return {"command": keelson.program, "args": ["stdio"], "env": env, **settings}


def http_entry(name, keelson, transport="http"):
    """The same for a running host's port, and the environment in which the agent finds the token."""
    url, env = keelson.data("status")["url"] + "/api/mcp", {TOKEN_VARIABLE: keelson.data("token")["token"]}
    if name == "codex":
        return {"url": url, "bearer_token_env_var": TOKEN_VARIABLE, "required": True}, env
    if transport == "ws":
        url = url.replace("http", "ws", 1) + "/ws"
    return {"type": transport, "url": url, "headers": {"Authorization": f"Bearer ${{{TOKEN_VARIABLE}}}"}}, env


def _proxies(model):
    """Whatever an agent would send to its vendor goes to the scripted model, which refuses to be a proxy."""
    return {"HTTPS_PROXY": model.url, "HTTP_PROXY": model.url, "NO_PROXY": "127.0.0.1,localhost"}


def run_agent(name, keelson, model, entry=None, **variables):
    """Run one prompt to a clean exit. With no `entry`, the agent has what is registered in its home."""
    agent, home = AGENTS[name], keelson.user_home
    args, env = agent.launch(home, model.url)
    command = [npm_program(name), *args, *(agent.register(home, entry) if entry else [])]
    env |= _proxies(model)
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            command,
            env=keelson.env | env | variables,
            cwd=keelson.project,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(LIMIT_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        log.seek(0)
        output = log.read()
    assert status == 0, f"{name} exited with {status}:\n{output[-4000:]}"
    events = [json.loads(line) for line in output.split("\n") if line.startswith("{")]
    return Session(output, sum(map(agent.is_success, events)))


@contextlib.contextmanager
def _dialogue(command, keelson, env):
    """An agent that speaks JSON lines. Gives a function that sends one, and the lines that it prints."""
    pipe = subprocess.PIPE
    with (
        keelson.stderr.open("ab") as log,
        subprocess.Popen(
            command, env=env, cwd=keelson.project, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True
        ) as process,
    ):

        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        def send(message):
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdin.flush()

        limit = threading.Timer(LIMIT_S, end)
        limit.start()
        try:
            yield send, map(json.loads, process.stdout)
        finally:
            limit.cancel()
            end()


def attend_agent(name, keelson, model, entry, reply):
    """Run one prompt as an editor would, whose user gives `reply` to each form.

    Returns the forms that the agent showed, each as its message and its schema.
    """
    agent, home = AGENTS[name], keelson.user_home
    args, env = agent.launch(home, model.url)
    command = [npm_program(name), *agent.attended(args), *agent.register(home, entry)]
    with _dialogue(command, keelson, keelson.env | env | _proxies(model)) as (send, events):
        return list(agent.forms(send, events, reply))
