"""Every client transport with every server transport and protocol version, with the SDK at both ends."""

import contextlib
import itertools
import subprocess
import sys

import anyio
import httpx2
import pytest
import websockets
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import ElicitResult, jsonrpc_message_adapter

from tests.support.keelson import FIXTURES, Keelson, child
from tests.support.waiting import PATIENCE_S
from tests.support.wire import HANDSHAKE, STATELESS

ERAS = {"handshake": HANDSHAKE, "stateless": STATELESS}
WAYS_IN = list(itertools.product(["stdio", "http", "websocket"], ERAS))
WAYS_OUT = list(itertools.product(["stdio", "http", "websocket", "sse"], ERAS))
# Five megabytes: past the SDK's default limits of 1 MiB an event and 4 MiB a body. The characters are
# those that a careless reader of lines or chunks would split at.
LINE, LINES = "é🌊\u2028\r\n" + "x" * 989, 5000


def entry(transport, era, port):
    if transport == "stdio":
        return child("sdk_server.py", "stdio", era, share="user")
    url = f"{'ws' if transport == 'websocket' else 'http'}://127.0.0.1:{port}/{era}/{transport}"
    return {"url": url} | ({"transport": "sse"} if transport == "sse" else {})


class Doors:
    """One host's inbound transports, each in the shape that the SDK's client takes."""

    def __init__(self, keelson):
        self._keelson = keelson
        self._url = keelson.data("status")["url"] + "/api/mcp"
        self._headers = {"Authorization": f"Bearer {keelson.data('token')['token']}"}

    def stdio(self):
        keelson = self._keelson
        shim = {"command": keelson.program, "args": ["stdio"], "env": keelson.env, "cwd": keelson.project}
        return stdio_client(StdioServerParameters(**shim), errlog=sys.__stderr__)

    @contextlib.asynccontextmanager
    async def http(self):
        async with (
            httpx2.AsyncClient(headers=self._headers, timeout=PATIENCE_S, trust_env=False) as http,
            streamable_http_client(self._url, http_client=http, max_sse_event_size=None) as streams,
        ):
            yield streams

    @contextlib.asynccontextmanager
    async def websocket(self):
        """The SDK has no such transport, so this one carries its messages."""
        url = self._url.replace("http", "ws", 1) + "/ws"
        arrive, read = anyio.create_memory_object_stream(0)
        write, leave = anyio.create_memory_object_stream(0)

        async def receive_all():
            with contextlib.suppress(anyio.BrokenResourceError):  # The client has finished.
                async for frame in socket:
                    await arrive.send(SessionMessage(jsonrpc_message_adapter.validate_json(frame)))

        async def send_all():
            async for item in leave:
                await socket.send(item.message.model_dump_json(by_alias=True, exclude_unset=True))

        options = {"subprotocols": ["mcp"], "additional_headers": self._headers, "max_size": None}
        with arrive, read, write, leave:
            async with (
                websockets.connect(url, proxy=None, **options) as socket,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(receive_all)
                tasks.start_soon(send_all)
                yield read, write
                tasks.cancel_scope.cancel()


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    """One host in front of a server for each transport."""
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-B", FIXTURES / "sdk_server.py", "network"]
        remote = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(remote.kill)
        port = int(remote.stdout.readline())
        keelson = Keelson(tmp_path_factory.mktemp("k"))
        stack.callback(keelson.close)
        keelson.configure({"-".join(way): entry(*way, port) for way in WAYS_OUT})
        keelson.data("start")
        yield Doors(keelson)


async def choose_blue(context, params):
    assert params.message == "Colour?"
    return ElicitResult(action="accept", content={"colour": "blue"})


@pytest.mark.parametrize("way_out", WAYS_OUT, ids="-".join)
@pytest.mark.parametrize("way_in", WAYS_IN, ids="-".join)
async def test_nothing_is_lost_on_the_way(doors, way_in, way_out):
    (door, client_era), (transport, server_era) = way_in, way_out
    mode = "legacy" if client_era == "handshake" else "auto"
    steps, counted = [], anyio.Event()

    async def call(tool, arguments=None, **options):
        result = await client.call_tool(f"mcp__{transport}-{server_era}__{tool}", arguments, **options)
        assert not result.is_error, result.content
        return result.content[0].text

    async def note_progress(*step):
        steps.append(step)
        if len(steps) == 3:
            counted.set()

    with anyio.fail_after(2 * PATIENCE_S):
        async with Client(getattr(doors, door)(), mode=mode, elicitation_callback=choose_blue) as client:
            assert client.protocol_version == ERAS[client_era]
            assert await call("whoami") == f"{transport} {ERAS[server_era]}"

            assert await call("count", {"to": 3}, progress_callback=note_progress) == "counted"
            await counted.wait()
            assert steps == [(step, 3, f"step {step}") for step in (1, 2, 3)]

            assert await call("paint") == "painted blue"

            # Every server calls its resource note://home.
            listed = (await client.list_resources()).resources
            (note,) = (each for each in listed if each.name.endswith(f"note-{transport}-{server_era}"))
            (content,) = (await client.read_resource(note.uri)).contents
            assert (content.uri, content.text) == (note.uri, f"a note from {transport} {server_era}")

            is_whole = await call("repeat", {"text": LINE, "times": LINES}) == LINE * LINES
            assert is_whole  # Compared apart, since pytest would take minutes to show a difference.
