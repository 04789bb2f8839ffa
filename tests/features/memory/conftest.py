import subprocess
from dataclasses import replace

import pytest

from keelson_mcp.contract.provider import Finished
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.memory.feature import MemoryFeature
from tests.support.workflow_runs import RunHarness


class Echo:
    id = "echo"

    def __init__(self):
        self.asked = []

    async def stream(self, turn):
        self.asked.append(turn.request)
        yield Finished("The cache is cold at dawn.", None)


class MemoryHost(RunHarness):
    """An embedded host with no embedding model, and an agent and the operator in its project."""

    def configure(self, text="", model="false"):
        (self.home / "config.toml").write_text(f"search.model = {model}\n{text}")

    async def use(self, verb, cwd=None, caller=None, **arguments):
        origin = self.call(cwd, **{"kind": "client", "name": "agent"} | (caller or {}))
        return await self.host.core.features[MemoryFeature].client.use(origin, verb, **arguments)

    async def remember(self, text, **options):
        return (await self.use("remember", text=text, **options))["id"]

    async def texts(self, query, **options):
        return [item["text"] for item in (await self.use("recall", query=query, **options))["items"]]

    async def command(self, name, cwd=None, **arguments):
        operator = replace(self.host.caller(cwd or self.project), kind="operator", name="cli")
        result = await self.host.core.executor.call(Call(f"mcp__host__{name}", arguments, operator))
        return result.get("structuredContent")

    async def refusal(self, work):
        with pytest.raises(Refusal) as caught:
            await work
        return caught.value

    def holding(self, text):
        """The home's files that hold the text. Opening the database here would drop SQLite's locks on it."""
        found = subprocess.run(["grep", "-rlaiF", text, self.home], capture_output=True, text=True)
        return found.stdout.split()


@pytest.fixture
def model():
    return Echo()


@pytest.fixture
async def memory(tmp_path, model):
    memory = MemoryHost(tmp_path, [model])
    memory.configure()
    await memory.restart()
    yield memory
    await memory.stop()
