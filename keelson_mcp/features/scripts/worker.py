"""The confined process that runs one script in Monty. Its argument is the path of Monty's binary.

Messages are lines of JSON. The host sends `{code}`. The worker sends `{id, name, arguments}` for each call,
and gets `{id, value}` or `{id, error}`. It ends with `{text}` or `{error}`.
"""

import asyncio
import itertools
import json
import sys
from typing import Any

from pydantic_monty import AsyncMonty, MontyError, MontyRuntimeError, MontySyntaxError, ResourceLimits

from keelson_mcp.features.scripts import limits

_LIMITS: ResourceLimits = {
    "max_feed_duration_secs": limits.COMPUTE_SECONDS,
    "max_memory": limits.MEMORY_BYTES,
    "max_suspensions": 10 * limits.CALLS,  # One call may suspend several times. The host counts the calls.
}
_ERROR_LENGTH = 4000


class HostCalls:
    """The script's `call`, and the replies that it waits for."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}

    async def call(self, name: object, arguments: object = None) -> object:
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise TypeError("call() takes a tool's name and a dict of arguments")
        id = next(self._ids)
        _send({"id": id, "name": name, "arguments": arguments or {}})
        self._waiting[id] = asyncio.get_running_loop().create_future()
        reply = await self._waiting[id]
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    async def receive(self, replies: asyncio.StreamReader) -> None:
        async for line in replies:
            reply = json.loads(line)
            if not (waiting := self._waiting.pop(reply["id"])).cancelled():
                waiting.set_result(reply)


def _as_list(value: object) -> list[object]:
    if isinstance(value, set | frozenset):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} is not JSON; convert it with str()")


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=_as_list)


def _send(message: object) -> None:
    if len(line := _to_json(message).encode()) > limits.MESSAGE_BYTES:
        raise ValueError(f"{len(line)} bytes are over the limit of {limits.MESSAGE_BYTES}")
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def _send_error(text: str) -> None:
    half = _ERROR_LENGTH // 2
    _send({"error": text if len(text) <= _ERROR_LENGTH else f"{text[:half]}\n[...]\n{text[-half:]}"})


async def main(binary: str) -> None:
    host, stdin = HostCalls(), asyncio.StreamReader(limits.MEMORY_BYTES)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
    code = json.loads(await stdin.readline())["code"]
    async with (
        asyncio.TaskGroup() as tasks,
        AsyncMonty(binary_path=binary, max_processes=1) as pool,
        pool.checkout(limits=_LIMITS) as session,
    ):
        tasks.create_task(host.receive(stdin))
        try:
            value = await session.feed_run(
                code, external_lookup={"call": host.call}, print_callback=lambda stream, text: None
            )
            _send({"text": value if isinstance(value, str) else _to_json(value)})
        except (MontyRuntimeError, MontySyntaxError) as error:
            _send_error(error.display())
        except MontyError as error:
            _send_error(str(error))
        except (TypeError, ValueError, RecursionError) as error:
            _send_error(f"Its value cannot be returned: {error}.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
