"""The `search` fixture: a home's embedder, memory index and tool search, without a host."""

from contextlib import closing

import pytest

from keelson_mcp.database.connection import open_database
from keelson_mcp.embeddings.embedder import Embedder
from keelson_mcp.features.discovery.tool_search import ToolSearch
from keelson_mcp.features.memory.index import MemoryIndex
from keelson_mcp.guardian import Guardian
from keelson_mcp.settings.home import Home


class SearchParts:
    """The retrieval parts of one home. `model` stands for the setting."""

    def __init__(self, home, db, guardian):
        self.guardian = guardian
        self.home, self.db, self.model = home, db, False
        self.start()

    def start(self):
        self.embedder = Embedder(self.home, self.guardian, lambda: self.model)
        self.index, self.tools = MemoryIndex(self.db, self.embedder), ToolSearch(self.db, self.embedder)

    async def stop(self):
        for part in (self.tools, self.index, self.embedder):
            await part.close()


@pytest.fixture
async def search(tmp_path):
    home = Home.at(tmp_path / "home")
    with closing(open_database(home)) as db:
        async with Guardian(home) as guardian:
            parts = SearchParts(home, db, guardian)
            yield parts
            await parts.stop()
