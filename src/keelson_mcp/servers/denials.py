"""Has a confined server's failures explained, and remembers what its sandbox lately denied."""

import asyncio
import itertools
import shlex
import time
from collections import deque
from collections.abc import Callable, Iterator

from keelson_mcp.contract.payload import Json
from keelson_mcp.guardian import Process
from keelson_mcp.protocol.peer import is_request

MAX_REMEMBERED = 10
_MAX_TEXT, _MAX_STRINGS = 16 * 1024, 64


class Denials:
    """What one server was lately denied. A changed entry is a new server, and starts with none."""

    def __init__(self) -> None:
        self._recent: dict[str, str | None] = {}

    def add(self, key: str, what: str, cure: tuple[str, ...]) -> str:
        """Returns what to tell the caller."""
        id, _, project = key.partition(".")  # `grant` does not edit a project's own config.
        grant = shlex.join(["keelson-mcp", "grant", id, *cure]) if cure and not project else None
        # The latest word on a path or host stands for the earlier ones.
        others = [(w, g) for w, g in self._recent.items() if w != what and (g is None or g != grant)]
        self._recent = dict([*others, (what, grant)][-MAX_REMEMBERED:])
        news = f"The sandbox of {id} denied {what}."
        if grant:
            return f"{news} To allow it, the user can run:\n{grant}"
        if cure:
            where = "the project's .keelson/config.toml, then run `keelson-mcp trust`"
            return f"{news} To allow it, the user can widen its `sandbox` ({shlex.join(cure)}) in {where}."
        return f"{news} No grant can allow it."

    def describe(self, mask: Callable[[str], str]) -> list[Json]:
        return [{"what": mask(what), "grant": grant and mask(grant)} for what, grant in self._recent.items()]


class Witness:
    """Watches one process, to know what it said and was denied while a request was open."""

    def __init__(self, id: str, process: Process, denials: Denials) -> None:
        self._id, self._process, self._denials = id, process, denials
        self._stderr: deque[tuple[float, bytes]] = deque(maxlen=128)
        self._open: dict[object, tuple[float, Json]] = {}
        self._settled = 0.0
        """When it last answered well. What it said before then is not why it died."""

    def sent(self, message: Json) -> None:
        if not self._process.enforcement.confined:
            return
        if message.get("method") == "notifications/cancelled":
            self._open.pop(message["params"]["requestId"], None)
        elif is_request(message):
            self._open[message["id"]] = time.monotonic(), message.get("params") or {}

    def heard(self, stderr: bytes) -> None:
        self._stderr.append((time.monotonic(), stderr[-_MAX_TEXT:]))

    def failed(self, message: Json) -> tuple[float, Json] | None:
        """If this message is the failure of a request: when that was sent, and its parameters."""
        if "method" in message or not isinstance(id := message.get("id"), int):
            return None
        request, result = self._open.pop(id, None), message.get("result")
        if isinstance(message.get("error"), dict) or (
            isinstance(result, dict) and result.get("isError") is True
        ):
            return request
        self._settled = request[0] if request else self._settled
        return None

    async def explained(self, reply: Json, since: float, params: Json) -> Json:
        """The failed reply, with the sandbox's part in it added if it had one."""
        if isinstance(error := reply.get("error"), dict):
            advice = await self._advice(error, since, params)
            return (
                reply | {"error": error | {"message": f"{error.get('message', '')}\n{advice}"}}
                if advice
                else reply
            )
        result = reply["result"]
        if isinstance(content := result.get("content", []), list):
            said = [
                [part.get("text") for part in content if isinstance(part, dict)],
                result.get("structuredContent"),
            ]
            if advice := await self._advice(said, since, params):
                return reply | {"result": result | {"content": [*content, {"type": "text", "text": advice}]}}
        return reply

    @property
    def awaits_reply(self) -> bool:
        return bool(self._open)

    async def post_mortem(self) -> str:
        """The sandbox's part in its death or its silence, if it had one."""
        return await self._advice(
            None, self._settled, next((params for _, params in self._open.values()), {})
        )

    async def _advice(self, said: object, since: float, params: Json) -> str:
        from keelson_mcp.guardian.diagnosis import diagnose
        from keelson_mcp.guardian.symptoms import Failure

        stderr = b"".join(data for when, data in self._stderr if when >= since)[-_MAX_TEXT:]
        text = "\n".join(_some_strings(said))[-_MAX_TEXT:] + "\n" + stderr.decode(errors="replace")
        arguments = tuple(word for word in _some_strings(params.get("arguments")) if len(word) < 4096)
        proxy, plan = self._process.proxy, self._process.plan
        turned_away = [host for when, host in proxy.denied if when >= since] if proxy else []
        failure = Failure(text, str(params.get("name", "")), arguments)
        if not (turned_away or failure.suggestive):
            return ""
        found = await asyncio.to_thread(diagnose, failure, plan, turned_away, bool(proxy and proxy.used))
        return "\n".join(self._denials.add(self._id, denial.what, denial.cure) for denial in found)


def _some_strings(value: object) -> Iterator[str]:
    return itertools.islice(_strings(value, 4), _MAX_STRINGS)


def _strings(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value if len(value) <= _MAX_TEXT else value[: _MAX_TEXT // 2] + value[-_MAX_TEXT // 2 :]
    elif depth and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item, depth - 1)
