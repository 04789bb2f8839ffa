"""A scripted model on loopback, streaming in the three formats that agents and gateways speak.

A script is a function from a `Turn` to what the model does next: text to say, or a `Use` of a tool.
In Chat Completions it may also be an iterator of text, which is sent as it comes.
"""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain


@dataclass(frozen=True)
class Turn:
    """One request, in terms that the formats share."""

    tools: list[str]
    """The names on offer. One inside a namespace is given as `NAMESPACE.NAME`."""
    results: list[str]
    """The text of each tool result so far."""
    body: dict = field(repr=False)
    headers: dict = field(repr=False)


@dataclass(frozen=True)
class Use:
    tool: str
    arguments: dict
    preface: str = ""
    """What the model says first. This module's `Responses` leaves it out."""


def use_once(suffix, **arguments):
    """The script that uses the tool whose name ends so, if it is on offer, and then says that it is done."""

    def script(turn):
        names = [name for name in turn.tools if name.replace("-", "_").endswith(suffix.replace("-", "_"))]
        return Use(names[0], arguments) if len(names) == 1 and not turn.results else "Done."

    return script


def _flatten(content):
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)


class Messages:
    """Anthropic's format."""

    def read(self, body):
        parts = [part for m in body["messages"] if isinstance(m["content"], list) for part in m["content"]]
        results = [_flatten(part.get("content", "")) for part in parts if part["type"] == "tool_result"]
        return [tool["name"] for tool in body.get("tools", [])], results

    def stream(self, move, serial, model):
        if isinstance(move, Use):
            block = {"type": "tool_use", "id": f"call_{serial}", "name": move.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(move.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": move}
        usage = {"input_tokens": 1, "output_tokens": 1}
        head = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": model}
        stop = {"stop_reason": "tool_use" if isinstance(move, Use) else "end_turn"}
        blocks = [(block, delta)]
        if isinstance(move, Use) and move.preface:
            blocks.insert(0, ({"type": "text", "text": ""}, {"type": "text_delta", "text": move.preface}))
        events = [{"type": "message_start", "message": head | {"content": [], "usage": usage}}]
        for index, (block, delta) in enumerate(blocks):
            events += [
                {"type": "content_block_start", "index": index, "content_block": block},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        return [
            *events,
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]


class Responses:
    """OpenAI's newer format."""

    def read(self, body):
        names = []
        for tool in body.get("tools", []):
            if "tools" in tool:
                names += [f"{tool['name']}.{member['name']}" for member in tool["tools"]]
            elif "name" in tool:
                names.append(tool["name"])
        items = body["input"] if isinstance(body["input"], list) else []
        return names, [
            _flatten(item["output"]) for item in items if item.get("type") == "function_call_output"
        ]

    def stream(self, move, serial, model):
        if isinstance(move, Use):
            namespace, _, name = move.tool.rpartition(".")
            item = {"type": "function_call", "call_id": f"call_{serial}", "name": name}
            item |= {"arguments": json.dumps(move.arguments)} | (
                {"namespace": namespace} if namespace else {}
            )
        else:
            content = [{"type": "output_text", "text": move}]
            item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": content}
        response = {"id": f"resp_{serial}", "model": model}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]


class Chat:
    """OpenAI's Chat Completions."""

    def read(self, body):
        names = [tool["function"]["name"] for tool in body.get("tools", []) if "function" in tool]
        return names, [_flatten(m["content"]) for m in body["messages"] if m["role"] == "tool"]

    def stream(self, move, serial, model):
        def chunk(reason, **delta):
            choice = {"index": 0, "delta": {"role": "assistant"} | delta, "finish_reason": reason}
            head = {"id": f"chat_{serial}", "object": "chat.completion.chunk", "created": 0, "model": model}
            return head | {"choices": [choice]}

        if isinstance(move, Iterator):
            return chain((chunk(None, content=text) for text in move), [chunk("stop"), "[DONE]"])
        if not isinstance(move, Use):
            return [chunk("stop", content=move), "[DONE]"]
        function = {"name": move.tool, "arguments": json.dumps(move.arguments)}
        call = {"index": 0, "id": f"call_{serial}", "type": "function", "function": function}
        preface = [chunk(None, content=move.preface)] if move.preface else []
        return [*preface, chunk("tool_calls", tool_calls=[call]), "[DONE]"]


FORMATS = {"/v1/messages": Messages(), "/v1/responses": Responses(), "/v1/chat/completions": Chat()}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (format := FORMATS.get(self.path.partition("?")[0])) is None:
            self.send_error(404)
            return
        body = json.loads(raw)
        turn = Turn(*format.read(body), body, dict(self.headers))
        self.server.turns.append(turn)
        events = format.stream(self.server.script(turn), len(self.server.turns), body["model"])
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            label = f"event: {event['type']}\n" if "type" in event else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"{label}data: {data}\n\n".encode())

    def log_message(self, format, *args):
        pass


class ScriptedModel(ThreadingHTTPServer):
    """Serves inside a `with` block, at `url`. `turns` holds every request that it has had."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.turns = []
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def results(self):
        """The tool results that came back to the model."""
        return max((turn.results for turn in self.turns), key=len, default=[])

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
