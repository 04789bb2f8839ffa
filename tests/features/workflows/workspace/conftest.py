import pytest

from tests.support.workspaces import open_harness


@pytest.fixture
async def bench(tmp_path):
    async with open_harness(tmp_path) as bench:
        yield bench
