import pytest

from tests.support.runs import Bench


@pytest.fixture
async def bench(tmp_path):
    bench = Bench(tmp_path)
    await bench.restart()
    yield bench
    await bench.stop()
