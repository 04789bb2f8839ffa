"""When the host polls instead of sleeping, on a clock that the test moves."""

import asyncio

import pytest

from keelson_mcp.transports import vigil
from keelson_mcp.transports.vigil import LONGEST_REST_SECONDS, POLL_SECONDS, Vigil

CLOSE, APART = POLL_SECONDS / 4, POLL_SECONDS * 2


@pytest.fixture
def polled(monkeypatch):
    """Notes a call after each gap. Gives whether the loop polled after each."""
    now, watch = 100.0, None
    monkeypatch.setattr(vigil, "monotonic", lambda: now)

    async def run(gaps):
        nonlocal now, watch
        watch, found = watch or Vigil(), []
        for gap in gaps:
            now += gap
            await asyncio.sleep(0)
            watch.note()
            found.append(watch.polling)
        return found

    return run


async def test_calls_that_come_apart_never_make_it_poll(polled):
    assert not any(await polled([APART] * 50))


async def test_it_polls_through_a_burst_and_no_longer(polled):
    assert await polled([APART, CLOSE, CLOSE, CLOSE, APART]) == [False, True, True, True, False]


async def test_polling_in_vain_dies_out_and_a_later_burst_brings_it_back(polled):
    assert sum(await polled([APART, CLOSE] * 1000)) < 15
    assert (await polled([LONGEST_REST_SECONDS, *[CLOSE] * 200, APART]))[1:-1] == [True] * 200
    assert (await polled([CLOSE] * 20 + [APART]))[-2:] == [True, False]
