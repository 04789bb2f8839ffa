import pytest

from tests.support.workflow_runs import RunHarness


@pytest.fixture
async def bench(tmp_path):
    bench = RunHarness(tmp_path)
    await bench.restart()
    yield bench
    await bench.stop()
