"""Claude and Copilot as providers of an embedded host: the real programs, against the scripted model."""

import asyncio
import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Workplace
from keelson_mcp.contract.provider import Request
from keelson_mcp.contract.tool import Call
from keelson_mcp.host import Host
from keelson_mcp.projects.detect import find_project
from tests.support.agents import DUMMY_KEY, MODEL
from tests.support.features import providers_of
from tests.support.model import ScriptedModel
from tests.support.programs import CACHE, npm_program
from tests.support.waiting import PATIENCE_S, is_running


def entry(kind, model, **more):
    # Whatever the program would send to its vendor goes to the scripted model, which refuses to be a proxy.
    env = {"HTTPS_PROXY": model.url, "HTTP_PROXY": model.url, "NO_PROXY": "127.0.0.1,localhost"}
    common = {"kind": kind, "model": MODEL, "api_key": DUMMY_KEY}
    if kind == "claude":
        own = {"base_url": model.url, "env": env | {"CLAUDE_CODE_MAX_RETRIES": "1"}}
    else:
        env["XDG_CACHE_HOME"] = str(CACHE / "copilot")  # It takes seconds to unpack itself.
        own = {"base_url": f"{model.url}/v1", "protocol": "chat", "command": npm_program(kind), "env": env}
    return {key: value for key, value in (common | own | more).items() if value is not None}


def in_order(*moves):
    """The script that makes each move in turn, and then says that it is done."""
    return lambda turn: (*moves, "Done.")[min(len(turn.results), len(moves))]


def answering(status, body=b'{"error": {"type": "error", "message": "Not now."}}', kind="application/json"):
    """A model that gives every request this answer."""
    model = ScriptedModel(None)

    class Handler(model.RequestHandlerClass):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(body)

    model.RequestHandlerClass = Handler
    return model


def streaming(events):
    labels = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    body = "".join(
        f"{label}data: {json.dumps(event)}\n\n" for label, event in zip(labels, events, strict=True)
    )
    return answering(200, body.encode(), "text/event-stream")


class ForbiddenCalls:
    """Calls that every real program is made to try in a workflow's node, and what must come of them."""

    aliases = ("Read", "Edit", "Bash")
    tools = ("mcp__code__read", "mcp__code__edit", "mcp__code__shell")

    def __init__(self, keelson):
        self.project, self.outside = keelson.project, keelson.root / "outside"
        plant(keelson.root, {"project/note.txt": "in here", "outside/hidden.txt": "out there"})
        (self.project / "link").symlink_to(self.outside)
        self.policy = {"rules": [{"decision": "deny", "arguments": {"command": "*forbidden*"}}]}
        self.calls = [
            ("mcp__code__shell", {"command": "touch forbidden"}),
            ("mcp__code__shell", {"command": "touch made link/made; cat note.txt link/hidden.txt"}),
            ("mcp__code__edit", {"edits": [{"path": "link/new.txt", "old": "", "new": "made"}]}),
            ("mcp__code__read", {"path": f"{self.outside}/hidden.txt"}),
        ]

    def check(self, model):
        denied, confined, *refused = model.results[: len(self.calls)]
        assert "denied by rule 1" in denied and not (self.project / "forbidden").exists()
        assert "in here" in confined and "Permission denied" in confined and (self.project / "made").exists()
        assert all("leads out of the project" in result for result in refused)
        assert os.listdir(self.outside) == ["hidden.txt"]
        assert "out there" not in json.dumps(model.turns[-1].body)
        assert f"Your working folder is {self.project}." in json.dumps(model.turns[0].body)


def programs(keelson):
    """The environment of each running process that works in a provider's folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "cwd").startswith(f"{keelson.home}/providers") and is_running(
                process.name
            ):
                found.append((process / "environ").read_text())
    return found


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.02)


def plant(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@dataclass
class Bench:
    host: Host
    caller: Caller
    place: Workplace
    events: list

    async def ask(self, prompt="Go.", **request):
        call = Call("test", {}, self.caller, trace="t" * 32)
        return await providers_of(self.host).run(Request(prompt, call, **request), self.events.append)

    def rows(self, query, *values):
        return list(self.host.core.ledger.db.execute(query, values))


@contextlib.asynccontextmanager
async def bench(keelson, provider, env=None, others=None, **tables):
    keelson.configure(providers={"it": provider} | (others or {}), **tables)
    caller = Caller("embedder", "test", find_project(keelson.project), keelson.env | (env or {}))
    async with Host(keelson.home) as host:
        yield Bench(host, caller, Workplace(keelson.project, write=(keelson.project,)), [])
    assert not programs(keelson)
