"""One party misbehaves or is huge. A bystander is still served, and the host's memory has a bound."""

import contextlib
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import crowd, web
from tests.support.crowd import FULL, megabytes
from tests.support.keelson import child
from tests.support.ribs import write_rib
from tests.support.waiting import eventually

MB = 1 << 20
TRANSPORTS = [crowd.Stdio, crowd.Http, crowd.WebSocket]


@pytest.fixture
def site(keelson):
    keelson.configure({"a": child("load_server.py"), "b": child("load_server.py")})
    return web.Web(keelson)


@contextlib.contextmanager
def bystander(keelson, what, most_mb):
    """Calls all through the block, each of which must succeed. Yields how long each has taken so far."""
    pid, waits, over = keelson.pid(), [], threading.Event()

    def keep_calling():
        while not over.wait(0.005) or not waits:
            began = time.monotonic()
            assert client.call("mcp__b__echo", tag="here") == "here"
            waits.append((time.monotonic() - began) * 1000)

    with crowd.Socket(keelson, None, False) as client, ThreadPoolExecutor(1) as pool:
        client.open().call("mcp__b__echo")
        before, calling = megabytes(pid, "VmHWM"), pool.submit(keep_calling)
        try:
            yield waits
        finally:
            over.set()
        calling.result()
    growth = megabytes(pid, "VmHWM") - before
    waited = f"median {statistics.median(waits):.1f} ms, longest {max(waits):.0f} ms"
    print(f"\n{what}: the peak grew {growth:.0f} MB; a bystander's calls: {waited}")
    assert growth < most_mb


def seen(keelson):
    path = keelson.home / "servers" / "a" / "seen"
    return len(path.read_text().split()) if path.exists() else 0


@pytest.mark.parametrize("kind", [crowd.Stdio, crowd.WebSocket])
def test_a_client_that_stops_reading_is_made_to_wait_and_loses_nothing(keelson, site, kind):
    calls, size = (400 if FULL else 48), (MB if FULL else 2 * MB)
    with kind(keelson, site, True) as client, bystander(keelson, f"{kind.__name__} not reading", 80):
        ids = []
        for number in range(calls):
            ids.append(client.start("mcp__a__echo", tag="x", size=size))
            if number - seen(keelson) < 3:  # Once the host has stopped taking them, there is no need.
                with contextlib.suppress(AssertionError):
                    eventually(lambda: seen(keelson) == len(ids), timeout=0.3 if ids[1:] else 30)
        assert seen(keelson) < calls
        if not FULL:
            assert [client.reply()["id"] for _ in ids] == ids


def test_an_http_client_that_stops_reading_costs_only_its_own_answers(keelson, site):
    with crowd.Http(keelson, site, True) as client, bystander(keelson, "Http not reading", 150):
        ids = [client.start("mcp__a__echo", tag="x", size=8 * MB) for _ in range(6)]
        eventually(lambda: seen(keelson) == len(ids))
        assert [client.reply()["id"] for _ in ids] == ids


def test_calls_to_a_child_that_stops_reading_are_refused_once_it_is_far_behind(keelson, site):
    with crowd.Socket(keelson, site, False) as client, bystander(keelson, "a deaf child", 320):
        client.open().call("mcp__a__deafen")
        for _ in range(100 if FULL else 20):
            client.start("mcp__a__echo", tag="x" * 4 * MB)
        assert "is not reading" in web.text(client.reply())


def test_a_child_that_asks_and_never_reads_the_answers_is_ended(keelson, site):
    with crowd.Socket(keelson, site, False) as client, bystander(keelson, "a flood of requests", 150):
        assert "did not read" in client.open().call("mcp__a__flood", method="ping", size=20_000)
        assert client.call("mcp__a__echo", tag="again") == "again"


def test_a_rib_that_asks_and_never_reads_the_answers_is_ended(keelson, site):
    body = """
    @rib.tool()
    async def flood(ctx: RibContext) -> None:
        '''Ask without end, and never let the loop read.'''
        for number in range(10**9):
            ctx._host._peer.send({"id": f"{number:.<20000}", "method": "rib/use"})
    """
    keelson.data("rib", "add", write_rib(keelson.root, "deaf", body), "--yes")
    with crowd.Socket(keelson, site, False) as client, bystander(keelson, "a rib's flood", 150):
        assert "did not read" in client.open().call("mcp__deaf__flood")


@pytest.mark.parametrize(
    "method", ["notifications/message", "notifications/tools/list_changed", "roots/list"]
)
@pytest.mark.slow
def test_a_flood_of_small_messages_leaves_room_for_others(keelson, site, method):
    with (
        crowd.Socket(keelson, site, False) as client,
        bystander(keelson, f"a flood of {method}", 150) as waits,
    ):
        client.write(web.request("initialize", protocolVersion="2025-11-25", capabilities={"roots": {}}))
        client.reply()
        client.start("mcp__a__flood", method=method)
        eventually(lambda: len(waits) > (300 if FULL else 30), timeout=100)


@pytest.mark.parametrize("kind", TRANSPORTS)
@pytest.mark.slow
def test_a_log_that_its_client_does_not_read_is_dropped(keelson, site, kind):
    with kind(keelson, site, False) as client, bystander(keelson, f"a log unread over {kind.__name__}", 60):
        client.open().call("mcp__a__echo")
        read_before = bytes_read(pid := keelson.pid())
        client.start("mcp__a__flood", method="notifications/message", size=100_000)
        eventually(lambda: bytes_read(pid) > read_before + (500 if FULL else 100) * MB)


def bytes_read(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.parametrize("count", [1, 4] if FULL else [2])
def test_huge_results_pass_at_once(keelson, site, count):
    size = 60_000_000 if FULL else 16_000_000
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(crowd.Socket(keelson, site, False)).open() for _ in range(count)]
        # They are parsed after the bystander has left, since that would hold up this process.
        with bystander(keelson, f"{count} x {size // 10**6} MB", 5 * count * size / MB):
            for client in clients:
                client.start("mcp__a__echo", tag="x", size=size)
            for client in clients:
                client.wait_for_bytes()
        assert [len(web.text(client.reply())) for client in clients] == [size] * count


@pytest.mark.slow
def test_a_huge_result_of_small_objects_passes(keelson, site):
    size = 60 if FULL else 6
    with crowd.Socket(keelson, site, False) as client:
        with bystander(keelson, f"{size} MB of rows", 10 * size + 50):
            client.open().start("mcp__a__rows", size=size * 1_000_000)
            client.wait_for_bytes()
        assert len(client.reply()["result"]["structuredContent"]["rows"]) > size * 13_000
