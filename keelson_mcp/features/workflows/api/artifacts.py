"""A run's files as MCP resources, `artifact:///<run>/<path>`, which clients see under `keelson://workflow/`.

Confined code writes that folder and the unconfined host reads it, so no link in it is ever followed.
"""

import asyncio
import base64
import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol import uris
from keelson_mcp.system import nofollow

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import RunView

SOURCE = "workflow"
MAX_BYTES = 8 << 20
MAX_NAMED = 20
_SCHEME = "artifact:///"


def uri_of(run: "RunView", path: str = "") -> str:
    return f"{_SCHEME}{run.id}/{quote(path, errors='surrogateescape')}"


def client_uri(uri: str) -> str:
    """The URI as clients see it."""
    return uris.qualify(SOURCE, uri)


@contextlib.contextmanager
def _opened(folder: str, path: str) -> Iterator[int]:
    if not folder or ".." in (steps := path.split("/")):
        raise FileNotFoundError(path)
    target = Path(folder, *steps)
    with (
        nofollow.folder(target.parent, Path(folder).parent) as above,
        nofollow.opened(target.name, os.O_RDONLY | os.O_NONBLOCK, above) as descriptor,
    ):
        yield descriptor


def _is_file(folder: str, path: str) -> bool:
    with contextlib.suppress(OSError, ValueError), _opened(folder, path) as descriptor:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    return False


def mentioned_in(run: "RunView", message: str) -> list[str]:
    """The files that a message names as `$ARTIFACTS_DIR/…`. A name may hold spaces, or end a sentence."""
    if not (folder := run.artifacts):
        return []
    found: list[str] = []
    for mention in islice(re.finditer(rf"{re.escape(folder)}/(?=(.{{1,255}}))", message), MAX_NAMED):
        ends = [end.start() for end in re.finditer(r"[^\w/]|$", mention[1])]
        found += islice((mention[1][:end] for end in reversed(ends) if _is_file(folder, mention[1][:end])), 1)
    return list(dict.fromkeys(found))


def read(run: "RunView", path: str) -> bytes:
    """Return a file's content, or for a folder the URIs of its entries, one per line."""
    with contextlib.suppress(OSError, ValueError), _opened(run.artifacts or "", path) as descriptor:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode):
            paths = (os.path.join(path, name) for name in sorted(os.listdir(descriptor)))
            return "\n".join(client_uri(uri_of(run, each)) for each in paths).encode()
        if stat.S_ISREG(mode):
            with open(descriptor, "rb", closefd=False) as file:
                if len(data := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                    return data
            message = f"The artifact {path} is over the limit of {MAX_BYTES >> 20} MiB."
            raise Refusal("output_too_large", message, f"It is in {run.artifacts}.")
    message = f"The run {run.id} has no artifact {path[:200]!r}."
    raise Refusal(
        "unknown_resource", message, f"{client_uri(uri_of(run))} lists them. Links are not followed."
    )


class ArtifactResources:
    """`find` limits callers to their project's runs. No resources are listed, as results link to them."""

    def __init__(self, find: Callable[[str, Caller], "RunView"]) -> None:
        self._find = find

    def resources(self, caller: Caller) -> list[Json]:
        return []

    async def read(self, call: Call) -> Json:
        uri = call.arguments["uri"]
        if not uri.startswith(_SCHEME):
            raise Refusal("unknown_resource", f"Unknown resource {uri[:500]!r}.")
        id, _, path = uri.removeprefix(_SCHEME).partition("/")
        run = self._find(id, call.caller)
        data = await asyncio.to_thread(read, run, unquote(path, errors="surrogateescape"))
        try:
            content = {"mimeType": "text/plain", "text": data.decode()}
        except UnicodeDecodeError:
            import mimetypes

            kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
            content = {"mimeType": kind, "blob": base64.b64encode(data).decode()}
        return {"contents": [{"uri": uri, **content}]}

    async def subscribe(self, call: Call) -> Json:
        raise Refusal("bad_arguments", "An artifact cannot be subscribed to.", "Read it again instead.")

    async def unsubscribe(self, call: Call) -> Json:
        return {}

    def release(self, caller: Caller) -> None:
        pass
