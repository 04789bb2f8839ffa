"""A gateway on loopback that gives prepared answers, faulty ones too, and a host that uses it."""

import asyncio
import contextlib
import json
import re
from dataclasses import dataclass, field

import tomlkit

from keelson_mcp import Host, Refusal, Rib, RibContext

PROTOCOLS = ("chat", "responses")


@dataclass
class Raw:
    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


@dataclass
class Says:
    """Text in pieces, then calls as (name, arguments). `end` is stop, length, filter, error, cut or hang."""

    pieces: tuple = ()
    calls: tuple = ()
    end: str = "stop"

    def chat(self):
        def chunk(finish=None, **delta):
            return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        yield from (chunk(content=piece) for piece in self.pieces)
        for index, (name, _) in enumerate(self.calls):
            yield chunk(tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": name}}])
        for part in (slice(3), slice(3, None)):
            for index, (_, arguments) in enumerate(self.calls):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": arguments[part]}}])
        if self.end == "error":
            yield {"error": {"message": "It fell over"}}
        elif self.end not in ("cut", "hang"):
            yield chunk({"filter": "content_filter"}.get(self.end, self.end))
            cached = {"prompt_tokens_details": {"cached_tokens": 30}}
            yield {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 7, **cached}}
            yield "[DONE]"

    def responses(self):
        yield from ({"type": "response.output_text.delta", "delta": piece} for piece in self.pieces)
        items = [{"type": "message", "content": [{"type": "output_text", "text": "".join(self.pieces)}]}]
        for index, (name, arguments) in enumerate(self.calls):
            items.append(
                {"type": "function_call", "call_id": f"c{index}", "name": name, "arguments": arguments}
            )
        yield from ({"type": "response.output_item.done", "item": item} for item in items)
        usage = {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 30}}
        if self.end == "error":
            yield {"type": "response.failed", "response": {"error": {"message": "It fell over"}}}
        elif self.end == "stop":
            yield {"type": "response.completed", "response": {"output": items, "usage": usage}}
        elif reason := {"length": "max_output_tokens", "filter": "content_filter"}.get(self.end):
            response = {"incomplete_details": {"reason": reason}, "usage": usage}
            yield {"type": "response.incomplete", "response": response}


def says(*pieces, end="stop"):
    return Says(pieces, end=end)


def uses(tool, arguments=None, end="stop"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return Says(calls=[(f"mcp__lab__{tool}", text)], end=end)


def events(*sent):
    text = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in sent)
    return Raw(200, text, {"content-type": "text/event-stream"})


class Server:
    """Each request takes the next of `answers`. None hangs up."""

    def __init__(self, answers):
        self.answers, self.paths, self.heads, self.bodies = list(answers), [], [], []
        self.hung_up = asyncio.Event()

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"(?i)content-length: (\d+)", head)
            self.bodies.append(length and json.loads(await reader.readexactly(int(length[1]))))
            self.heads.append(head)
            self.paths.append(path := head.split()[1])
            if (answer := self.answers.pop(0)) is None:
                return
            raw = answer
            if isinstance(answer, Says):
                raw = events(*(answer.chat() if "/chat/" in path else answer.responses()))
            headers = "".join(f"{name}: {value}\r\n" for name, value in raw.headers.items())
            body = raw.body if isinstance(raw.body, str) else json.dumps(raw.body)
            writer.write(f"HTTP/1.1 {raw.status} X\r\nconnection: close\r\n{headers}\r\n{body}".encode())
            if getattr(answer, "end", None) == "hang":
                await reader.read()
                self.hung_up.set()

    @property
    def results(self):
        """The tool results in the last request."""
        sent = self.bodies[-1].get("messages") or self.bodies[-1]["input"]
        return [m.get("output") or m["content"] for m in sent if "output" in m or m.get("role") == "tool"]


def lab(ran):
    rib, both = Rib("lab"), asyncio.Barrier(2)

    @rib.tool()
    async def note(ctx: RibContext, text: str = "") -> str:
        """Take a note."""
        await asyncio.sleep(0.02 if text == "slow" else 0)
        ran.append(text)
        return f"noted {text}"

    @rib.tool(read_only=True)
    async def meet(ctx: RibContext) -> str:
        """Return once a second call is running."""
        await both.wait()
        return "met"

    @rib.tool(read_only=True)
    async def fail(ctx: RibContext) -> str:
        """Refuse."""
        ran.append("fail")
        raise Refusal("broken", "It is broken.")

    @rib.tool(read_only=True)
    async def wait(ctx: RibContext, seconds: float) -> str:
        """Take time."""
        ran.append("wait")
        await asyncio.sleep(seconds)
        return "pending"

    return rib


@dataclass
class Bench:
    host: Host
    server: Server
    ran: list
    folder: object

    async def turn(self, prompt="Go.", **options):
        async with asyncio.timeout(30):
            return await self.host.turn(prompt, **{"tools": "mcp__lab__*", "cwd": self.folder} | options)

    async def refusal(self, *args, **options):
        try:
            reply = await self.turn(*args, **options)
        except Refusal as refusal:
            return refusal
        raise AssertionError(f"The turn ended with {reply}.")

    def rows(self, query):
        return self.host.core.ledger.db.execute(query).fetchall()

    @property
    def outcomes(self):
        return self.rows("SELECT name, status FROM ledger WHERE kind = 'outcome'")


@contextlib.asynccontextmanager
async def bench(folder, *answers, protocol="chat", entry=None, ribs=(), providers=(), tls=None, **tables):
    """The provider `local` is the server. In its `entry`, `{url}` stands for the server's."""
    server, ran, home, project = Server(answers), [], folder / "home", folder / "project"
    home.mkdir(exist_ok=True)
    project.mkdir(exist_ok=True)
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0, ssl=tls) as listener:
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        entry = {"base_url": "{url}/v1", "model": "tiny", "protocol": protocol} | (entry or {})
        entry["base_url"] = entry["base_url"].replace("{url}", server.url)
        entry = {key: value for key, value in entry.items() if value is not None}
        grants = {"ribs": tables.pop("grants")} if "grants" in tables else {}
        config = {"vault": {"backend": "file"}, "providers": {"local": entry}, **grants, **tables}
        (home / "config.toml").write_text(tomlkit.dumps(config))
        async with Host(home, ribs=[lab(ran), *ribs], providers=providers) as host:
            yield Bench(host, server, ran, project)
