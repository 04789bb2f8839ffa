"""When the host and the shim poll instead of sleeping, on a clock that the test moves."""

import pytest

from keelson_mcp.transports import vigil
from keelson_mcp.transports.vigil import LONGEST_REST_SECONDS, POLL_SECONDS, Vigil

CLOSE, APART = POLL_SECONDS / 4, POLL_SECONDS * 2


@pytest.fixture
def polled(monkeypatch):
    """Notes a message after each gap. Gives whether it polled after each."""
    now, watch = 100.0, None
    monkeypatch.setattr(vigil, "monotonic", lambda: now)

    def run(gaps, processors=2):
        nonlocal now, watch
        monkeypatch.setattr(vigil.os, "sched_getaffinity", lambda pid: range(processors))
        watch, found = watch or Vigil(), []
        for gap in gaps:
            now += gap
            went_on = watch.goes_on()
            assert watch.note() == (watch.polling and not went_on)
            found.append(watch.polling)
        return found

    return run


def test_on_one_processor_it_never_polls(polled):
    assert not any(polled([CLOSE] * 50, processors=1))


def test_calls_that_come_apart_never_make_it_poll(polled):
    assert not any(polled([APART] * 50))


def test_it_polls_through_a_burst_and_no_longer(polled):
    assert polled([APART, CLOSE, CLOSE, CLOSE, APART]) == [False, True, True, True, False]


def test_polling_in_vain_dies_out_and_a_later_burst_brings_it_back(polled):
    assert sum(polled([APART, CLOSE] * 1000)) < 15
    assert polled([LONGEST_REST_SECONDS, *[CLOSE] * 200, APART])[1:-1] == [True] * 200
    assert polled([CLOSE] * 20 + [APART])[-2:] == [True, False]
