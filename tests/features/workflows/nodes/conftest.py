import asyncio

import pytest

from keelson_mcp.contract.provider import Finished
from tests.support.workflow_runs import RunHarness


class Scripted:
    """Gives its `replies` in order. A tuple is calls of tools, then the text; None never answers."""

    id = "scripted"

    def __init__(self):
        self.replies, self.turns = [], []

    def asked(self, field):
        return [getattr(turn.request, field) for turn in self.turns]

    async def stream(self, turn):
        self.turns.append(turn)
        if (reply := self.replies.pop(0)) is None:
            await asyncio.Event().wait()
        *calls, text = reply if isinstance(reply, tuple) else (reply,)
        for name, arguments in calls:
            await turn.toolbox.call(name, arguments)
        yield Finished(text, f"s{len(self.turns)}")


@pytest.fixture
def model():
    return Scripted()


@pytest.fixture
async def bench(tmp_path, model):
    bench = RunHarness(tmp_path, [model])
    await bench.restart()
    yield bench
    await bench.stop()
