"""An embedded host whose one tool can be reached by every kind of caller."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import tomlkit

from keelson_mcp import Host, Rib, RibContext
from keelson_mcp.contract.caller import NoChannel
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.provider import Finished, Request
from keelson_mcp.contract.tool import Call
from tests.support.features import providers_of
from tests.support.waiting import PATIENCE_S
from tests.support.workflow_files import save

TOUCH = "mcp__files__touch"


class Eager:
    """A model that calls the tool with the arguments in its prompt, and says what came of it."""

    id = "eager"

    async def stream(self, turn):
        yield Finished(text_of(await turn.toolbox.call(TOUCH, json.loads(turn.request.prompt))))


class Listening(NoChannel):
    def __init__(self):
        self.heard = asyncio.Queue()

    def notify(self, method, params):
        self.heard.put_nowait(params.get("message", ""))


@dataclass
class Bench:
    host: Host
    project: Any
    touched: list = field(default_factory=list)
    channel: Listening = field(default_factory=Listening)

    def configure(self, *rules, policy=None, **tables):
        tables = {"ribs": {"relay": {"may_call": [TOUCH]}}} | tables
        self.host.home.config.write_text(
            tomlkit.dumps(tables | {"policy": {"rules": rules, **(policy or {})}})
        )
        self.host.core.settings.reload()
        assert self.host.core.settings.error is None

    def caller(self, actor="client:claude-code"):
        kind, name = actor.split(":")
        return replace(self.host.caller(self.project), kind=kind, name=name)

    async def call(self, tool=TOUCH, actor="client:claude-code", /, **arguments):
        return await self.host.core.executor.call(Call(tool, arguments, self.caller(actor), self.channel))

    async def command(self, name, /, **arguments):
        return (await self.call(f"mcp__host__{name}", "operator:cli", **arguments)).get("structuredContent")

    async def turn(self, actor="client:claude-code", /, **arguments):
        request = Request(json.dumps(arguments), Call("", {}, self.caller(actor)), allowed_tools=[TOUCH])
        return (await providers_of(self.host).run(request)).text

    async def asked(self):
        """The newest question, once the caller has been told its command."""
        while "approval resolve" not in (told := await self.channel.heard.get()):
            pass
        question = (await self.command("approval_list"))["approvals"][-1]
        assert f"keelson-mcp approval resolve {question['id']} --approve" in told
        return question

    def events(self):
        query = "SELECT name, actor FROM ledger WHERE name LIKE 'approval.%' ORDER BY id"
        return list(self.host.core.ledger.db.execute(query))


@asynccontextmanager
async def bench_in(folder, *ribs):
    files, relay = Rib("files"), Rib("relay")

    @files.tool(timeout=0.5)
    async def touch(ctx: RibContext, path: str = "", edits: Any = None, options: Any = None) -> str:
        bench.touched.append(path)
        return "touched"

    @files.tool(read_only=True)
    async def look(ctx: RibContext) -> str:
        return "seen"

    @relay.tool(timeout=0.5)
    async def on(ctx: RibContext, path: str = "", tool: str = TOUCH) -> str:
        return text_of(await ctx.call_tool(tool, {"path": path}))

    node = {"id": "a", "tool": TOUCH, "with": {"path": "$inputs.path"}}
    save(folder / "home", "step", node, expose=True, inputs={"path": {"type": "string"}})
    (project := folder / "project").mkdir()
    host = Host(folder / "home", ribs=[files, relay, *ribs], providers=[Eager()])
    async with asyncio.timeout(PATIENCE_S), host:
        bench = Bench(host, project)
        bench.configure()
        yield bench
