"""A server that speaks the Language Server Protocol."""

import asyncio
import itertools
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from keelson_mcp.code.languages.registry import require_language, suffix_of
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.features.code.language_servers.connection import Connection
from keelson_mcp.features.code.language_servers.server import Place, Problem, TextEdit
from keelson_mcp.protocol.errors import INVALID_REQUEST, RpcError
from keelson_mcp.protocol.peer import Peer, RpcRequest, notification

_ERROR = 1
_TRY_AGAIN = (-32801, -32802)
"""ContentModified and ServerCancelled: the server's own background work interrupted the request."""
_LOAD_FAILED = "initial workspace load failed:"
"""gopls gives the reason only in its log, and answers requests with "no package metadata"."""
_CAPABILITIES = {
    "textDocument": {"diagnostic": {}, "rename": {}},
    "experimental": {"serverStatusNotification": True},
}


class LspServer:
    def __init__(
        self, connection: Connection, name: str, root: Path, folder: Path, options: Json, reports_status: bool
    ) -> None:
        """`folder` is the part of the checkout that it loads. One that `reports_status` loads it late."""
        self.title, self.warning = name, ""
        self._connection, self._root, self._folder, self._options = connection, root, folder, options
        self.peer = Peer(self._send, self._on_request, self._on_notification)
        self._capabilities: Json = {}
        self._versions = itertools.count(1)
        self._idle = asyncio.Event()
        if not reports_status:
            self._idle.set()

    def receive(self, message: Json) -> None:
        self.peer.receive({"result": None} | message)

    async def start(self) -> None:
        uri = self._folder.as_uri()
        answer = await self._request(
            "initialize",
            {
                "processId": None,
                "rootUri": uri,
                "workspaceFolders": [{"uri": uri, "name": self._folder.name}],
                "capabilities": _CAPABILITIES,
                "initializationOptions": self._options,
            },
        )
        self._capabilities = answer["capabilities"]
        version = str(answer.get("serverInfo", {}).get("version", ""))
        if version[:1].isdigit():  # gopls gives its whole build record instead.
            self.title += f" {version.split()[0][:40]}"
        self._send(notification("initialized", {}))

    async def loaded(self) -> None:
        await self._idle.wait()

    def show(self, path: str, text: str, *, is_new: bool) -> None:
        document = self._document(path) | {"version": next(self._versions)}
        if is_new:
            language = require_language(path).id + "react" * (suffix_of(path) in (".jsx", ".tsx"))
            opened = document | {"languageId": language, "text": text}
            self._send(notification("textDocument/didOpen", {"textDocument": opened}))
        else:
            change = {"textDocument": document, "contentChanges": [{"text": text}]}
            self._send(notification("textDocument/didChange", change))

    async def definitions(self, place: Place) -> list[Place]:
        return await self._locations("definition", place)

    async def implementations(self, place: Place) -> list[Place]:
        return await self._locations("implementation", place)

    async def references(self, place: Place) -> list[Place]:
        return await self._locations("references", place, context={"includeDeclaration": True})

    async def rename(self, place: Place, new_name: str) -> list[TextEdit]:
        edit = await self._request("textDocument/rename", self._at(place) | {"newName": new_name}) or {}
        changes = list((edit.get("changes") or {}).items())
        for change in edit.get("documentChanges") or ():
            if "kind" in change:
                raise RpcError(INVALID_REQUEST, "it would have to move files")
            changes.append((change["textDocument"]["uri"], change["edits"]))
        return [
            TextEdit(
                self._place(uri, each["range"]["start"]),
                self._place(uri, each["range"]["end"]),
                each["newText"],
            )
            for uri, edits in changes
            for each in edits
        ]

    async def errors(self, path: str) -> list[Problem]:
        """None from a server that only pushes them, as old versions of gopls do."""
        if not self._capabilities.get("diagnosticProvider"):
            return []
        report = await self._request("textDocument/diagnostic", {"textDocument": self._document(path)})
        return [
            Problem(each["range"]["start"]["line"] + 1, str(each.get("code")), each["message"])
            for each in report["items"]
            if each.get("severity", _ERROR) == _ERROR
        ]

    async def _locations(self, question: str, place: Place, **more: object) -> list[Place]:
        found = await self._request(f"textDocument/{question}", self._at(place) | more) or []
        locations = found if isinstance(found, list) else [found]
        return [self._place(each["uri"], each["range"]["start"]) for each in locations]

    async def _request(self, method: str, params: Json) -> Any:
        while True:
            try:
                return await self.peer.request(method, params)
            except RpcError as error:
                if error.code not in _TRY_AGAIN:
                    raise
            await asyncio.sleep(0.05)

    def _document(self, path: str) -> Json:
        return {"uri": (self._root / path).as_uri()}

    def _at(self, place: Place) -> Json:
        position = {"line": place.line - 1, "character": place.column}
        return {"textDocument": self._document(place.path), "position": position}

    def _place(self, uri: str, position: Json) -> Place:
        path = unquote(uri.removeprefix("file://")).removeprefix(f"{self._root}{os.sep}")
        return Place(path, position["line"] + 1, position["character"])

    def _send(self, message: Json) -> None:
        if message.get("method") == "notifications/cancelled":
            message = notification("$/cancelRequest", {"id": message["params"]["requestId"]})
        data = encode(message)
        self._connection.write(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))

    async def _on_request(self, request: RpcRequest) -> Any:
        """It has no settings and no editor to ask, so every answer is empty."""
        return [None] * len(request.params["items"]) if request.method == "workspace/configuration" else None

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "experimental/serverStatus":
            self._warn("" if params["health"] == "ok" else str(params.get("message", "")))
            (self._idle.set if params["quiescent"] else self._idle.clear)()
        elif method == "window/logMessage" and _LOAD_FAILED in params["message"]:
            self._warn(params["message"].partition(_LOAD_FAILED)[2])

    def _warn(self, message: str) -> None:
        self.warning = " ".join(message.split())[:400]
