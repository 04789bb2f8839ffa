"""Codex and Pi as providers: the real programs in a scratch home, against a scripted Responses endpoint."""

import contextlib
import json
import os
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.provider import Request
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.host import Host
from tests.support.features import providers_of
from tests.support.keelson import faulty
from tests.support.model import Responses, ScriptedModel, Turn, Use
from tests.support.programs import node, npm_program
from tests.support.waiting import is_running

KEY = "!dummy-key"
CUT = object()
USAGE = {
    "input_tokens": 10,
    "input_tokens_details": {"cached_tokens": 3},
    "output_tokens": 2,
    "total_tokens": 12,
}


@dataclass(frozen=True)
class Custom:
    """A call of one of Codex's tools that take free text."""

    tool: str
    text: str


def _events(move, serial):
    def item(fields, *deltas, **empty):
        yield {"type": "response.output_item.added", "output_index": 0, "item": fields | empty}
        for kind, delta in deltas:
            place = {"item_id": fields["id"], "output_index": 0, "content_index": 0, "summary_index": 0}
            yield {"type": f"response.{kind}.delta", "delta": delta} | place
        yield {"type": "response.output_item.done", "output_index": 0, "item": fields}

    def message(text):
        fields = {"type": "message", "id": f"msg_{serial}", "role": "assistant"}
        fields["content"] = [{"type": "output_text", "text": text}]
        return item(fields, ("output_text", text[:2]), ("output_text", text[2:]), content=[])

    yield {"type": "response.created", "response": {"id": f"resp_{serial}"}}
    call = {"id": f"fc_{serial}", "call_id": f"call_{serial}"}
    if move is CUT:
        return
    if isinstance(move, Use):
        if move.preface:
            yield from message(move.preface)
        space, _, name = move.tool.rpartition(".")
        call |= {"type": "function_call", "name": name, "arguments": json.dumps(move.arguments)}
        yield from item(call | ({"namespace": space} if space else {}), arguments="")
    elif isinstance(move, Custom):
        yield from item(call | {"type": "custom_tool_call", "name": move.tool, "input": move.text})
    else:
        thought = {
            "type": "reasoning",
            "id": f"rs_{serial}",
            "summary": [{"type": "summary_text", "text": "Hm."}],
        }
        yield from item(thought, ("reasoning_summary_text", "Hm."), summary=[])
        yield from message(move)
    response = {"id": f"resp_{serial}", "status": "completed", "usage": USAGE}
    yield {"type": "response.completed", "response": response}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = Turn(
            *Responses().read(body), body, {name.lower(): text for name, text in self.headers.items()}
        )
        self.server.turns.append(turn)
        move = self.server.script(turn)
        with contextlib.suppress(ConnectionError):
            self.send_response(move if isinstance(move, int) else 200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in () if isinstance(move, int) else _events(move, len(self.server.turns)):
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, format, *args):
        pass


class Bench:
    """The provider `v`, and the confined server `box`. A move may also be an HTTP status, or `CUT`."""

    def __init__(self, kind, keelson, model):
        self.kind, self.keelson, self.model = kind, keelson, model
        self.events = []
        model.RequestHandlerClass = _Handler
        # Whatever a program would send to its vendor goes to the scripted model, which is no proxy.
        keelson.env |= {"HTTPS_PROXY": model.url, "NO_PROXY": "127.0.0.1"}
        self.entry = {
            "kind": kind,
            "model": "mock-model",
            "base_url": f"{model.url}/v1",
            "api_key": "${env:KEY}",
        }
        keelson.env["KEY"] = KEY
        if kind == "pi":
            folders = [os.path.dirname(node(22)), os.path.dirname(npm_program("pi")), keelson.env["PATH"]]
            keelson.env["PATH"] = os.pathsep.join(folders)
            self.write(".pi/agent/settings.json", json.dumps({"retry": {"baseDelayMs": 1}}))
        self.configure()

    def configure(self, **tables):
        self.keelson.configure({"box": faulty("box")}, providers={"v": self.entry}, **tables)

    def write(self, path, text, root=None):
        path = (root or self.keelson.user_home) / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def play(self, *moves):
        """The model makes these moves, and then repeats the last."""
        left = list(moves)
        self.model.script = lambda turn: left.pop(0) if len(left) > 1 else left[0]

    def use(self, tool, **arguments):
        return Use(self.shown(tool), arguments)

    def shown(self, tool):
        return tool.replace("mcp__", "keelson.", 1) if self.kind == "codex" else tool

    def caller(self, host):
        return Caller("embedder", "test", host.caller(self.keelson.project).project, self.keelson.env)

    async def run(self, prompt="Go.", **fields):
        """One turn, on a host of its own."""
        async with Host(self.keelson.home) as host:
            return await providers_of(host).run(
                Request(prompt, Call("turn", {}, self.caller(host)), **fields), self.events.append
            )

    async def refusal(self, **fields):
        with pytest.raises(Refusal) as caught:
            await self.run(**fields)
        assert not self.processes()
        return caught.value

    def processes(self):
        """Those that run in the provider's folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "cwd").readlink() == self.keelson.home / "providers/v" and is_running(
                    process.name
                ):
                    found.append(process.name)
        return found


@contextlib.contextmanager
def bench_for(kind, keelson):
    with ScriptedModel(lambda turn: "Done.") as model:
        yield Bench(kind, keelson, model)
